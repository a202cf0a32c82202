"""The page in headless Chromium."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import wait_for
from tests.treeserve.served.conftest import QUEUE_TOKENS

MARKUP = "<img src=x onerror=alert(1)><b>it's $HOME</b>"
URGENT = {"urgent": {"type": "boolean"}}
OFFLINE = ["--disable-quic", "--disable-background-networking"]
PHONE = {"width": 320, "height": 480}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def window():
    """Each test has a tab of its own, and the page stores nothing outside its tab."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.new_page()  # keeps the window open
        yield context


@pytest.fixture
def page(window, server):
    """With the key typed in. It must load nothing from elsewhere, and throw nothing."""
    urls, errors = [], []
    with window.new_page() as page:
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(server.key)
        yield page
    assert not errors
    assert all(url.startswith((server.url, "data:")) for url in urls)


def fill(page, schema, texts):
    page.get_by_label("Schema").fill(json.dumps(schema))
    for button in page.get_by_role("button", name="Remove").all()[::-1]:
        button.click()
    for text in texts:
        page.get_by_role("button", name="Add a text").click()
        page.keyboard.insert_text(text)


def list_texts(page):
    return [box.input_value() for box in page.get_by_label("Text", exact=True).all()]


def click(page, name):
    page.get_by_role("button", name=name).click()


def add_example(page, text, answer):
    page.locator("#help").evaluate("help => help.open = true")
    click(page, "Add an example")
    page.get_by_label("Example's text").last.fill(text)
    page.get_by_label("Example's answer").last.fill(answer)


def expect_mistake(page, box, message):
    expect(page.get_by_role("alert")).to_have_text(message)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(box).to_be_focused()


def test_spans_and_evidence_are_marked_in_texts_and_records(page, server):
    order = {"type": "span", "pattern": "[A-Z]{2}-[0-9]+"}
    fill(page, {"order": order}, [f"👩‍👩‍👧 Hi. {MARKUP} is XY-99 😀 here."])
    page.locator("#help").evaluate("help => help.open = true")
    page.get_by_label("Evidence").check()
    click(page, "Decide")
    expect(page.locator("mark.span")).to_have_text("XY-99")
    sentence = "".join(page.locator("mark.evidence").all_text_contents())
    assert sentence == page.locator("q").text_content() == f"{MARKUP} is XY-99 😀 here."

    schema = {"order": order | {"source": "body"}, "pet": {"choices_from": "pets"}}
    fill(page, schema, [json.dumps({"title": "AB-1", "body": "See AB-2", "pets": ["Cow"]})])
    click(page, "Decide")
    expect(page.locator("mark.span")).to_have_text("AB-2")
    expect(page.get_by_role("heading", name="pet: Cow")).to_be_visible()


def test_by_keyboard_the_bars_show_the_servers_probabilities(page, server):
    schema = {"kind": {"choices": ["a", "b"]}}
    # Past the preset to the schema, to the first text, and past each "Remove" to the others.
    for num_tabs, text in [(2, json.dumps(schema)), (1, "Charged\ntwice."), (2, " "), (2, " ")]:
        for _ in range(num_tabs):
            page.keyboard.press("Tab")
        page.keyboard.press("Control+a")
        page.keyboard.insert_text(text)
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    kind = server.decide(schema, ["Charged\ntwice."])[0]["fields"]["kind"]
    expect(page.locator(".chosen")).to_have_text(f"{kind['value']}{kind['probability']:.1%}")
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert widths[0] / sum(widths) == pytest.approx(kind["probability"], abs=0.02)


def test_every_preset_runs_on_a_narrow_screen(page):
    page.set_viewport_size({"width": 320, "height": 640})
    for name in page.locator("option").all_inner_texts():
        page.get_by_label("Start from").select_option(name)
        page.get_by_role("button", name="Decide").click()
        expect(page.locator("article:has(.bar) h2")).to_have_text(list_texts(page))
        expect(page.locator("article").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_markup_shows_as_text(page):
    fill(page, {MARKUP: {"choices": [MARKUP, "b"]}}, [MARKUP])
    page.keyboard.press("Control+Enter")
    expect(page.locator("#results h2")).to_have_text(MARKUP)
    expect(page.locator("#results h3")).to_contain_text(MARKUP)
    expect(page.locator("#results li").get_by_text(MARKUP)).to_have_count(1)
    assert page.locator("#results img, #results b").count() == 0


def test_a_corrected_answer_becomes_an_example_and_reasoning_is_shown(page, server):
    fill(page, URGENT, [MARKUP])
    click(page, "Decide")
    click(page, "Correct as an example")
    expect(page.get_by_label("Example's text")).to_have_value(MARKUP)
    page.get_by_label("Example's answer").fill("{urgent")
    click(page, "Decide")
    expect(page.get_by_role("alert")).to_contain_text("This answer is not JSON")
    page.get_by_label("Example's answer").fill('{"urgent": true}')
    page.get_by_label("Reasoning tokens").fill("6")
    page.reload()
    page.get_by_label("API key").fill(server.key)
    click(page, "Decide")
    examples = [{"context": MARKUP, "decision": {"urgent": True}}]
    [result] = server.decide(URGENT, [MARKUP], examples=examples, reasoning_tokens=6)
    expect(page.locator(".chosen")).to_contain_text(
        f"{result['fields']['urgent']['probability']:.1%}"
    )
    assert page.locator(".reasoning").text_content() == result["reasoning"]


def test_mistakes_are_explained_where_a_phone_shows_them(page):
    page.set_viewport_size(PHONE)
    fill(page, {"name": {"type": "string"}}, ["a"])
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("'name': free text cannot be scored")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.get_by_label("Schema").fill("{")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("The schema is not JSON")


def test_a_bad_number_in_a_closed_section_is_shown(page):
    page.set_viewport_size(PHONE)
    section, box = page.get_by_text("Examples, reasoning"), page.get_by_label("Reasoning tokens")
    section.click()
    for typed, message in [("-1", "whole number"), ("1e", "whole number"), ("9999", "8,?192")]:
        box.fill(typed)
        section.click()
        click(page, "Decide")
        expect_mistake(page, box, re.compile(f"^[^_]*{message}"))


def test_a_wrong_example_is_pointed_at_in_the_pages_words(page):
    page.set_viewport_size(PHONE)
    fill(page, {"True context": {"type": "boolean", "nullable": True}}, ["a"])
    add_example(page, "", "")
    add_example(page, "b", '{"True context": true}')
    add_example(page, "", "")
    text, answer = (page.get_by_label(f"Example's {part}").last for part in ("text", "answer"))
    none_of = "'True context' has 'None', which is none of true, false, null"
    for typed_text, typed_answer, box, message in [
        (" ", "{}", text, "Enter this example's text."),
        ("c", "{}", answer, "Enter this example's answer."),
        ("c", "true", answer, re.compile("This answer must name its fields")),
        ("c", '{"True context": "None"}', answer, none_of),
    ]:
        text.fill(typed_text)
        answer.fill(typed_answer)
        page.keyboard.press("Control+Enter")
        expect_mistake(page, box, message)


def test_a_double_click_removes_one_text_and_removals_can_be_undone(page):
    first, second, third = list_texts(page)
    page.get_by_role("button", name="Remove").first.dblclick()
    assert list_texts(page) == [second, third]
    page.get_by_role("button", name="Remove").first.click()
    page.get_by_label("Text", exact=True).fill("typed since")
    click(page, "Undo removal")
    click(page, "Undo removal")
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    page.reload()
    assert list_texts(page) == [first, second, "typed since"]


def test_stop_is_on_screen_throughout_a_race_and_ends_it(page):
    page.set_viewport_size(PHONE)
    held = []
    page.route("**/v1/decision", lambda route: held.append(route))
    with page.expect_request("**/v1/decision"):
        click(page, "Race")
    stop = page.get_by_role("button", name="Stop")
    expect(stop).to_be_in_viewport(ratio=1)
    page.get_by_role("heading", name="treeserve").scroll_into_view_if_needed()
    expect(stop).to_be_in_viewport(ratio=1)
    with page.expect_event("requestfailed"):
        stop.click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(stop).to_be_hidden()


def test_the_race_generates_the_same_fields(page):
    fill(page, {"stars": {"choices": [1, 2]}, "urgent": {"type": "boolean"}}, ["a"])
    page.get_by_role("button", name="Race").click()
    expect(page.get_by_role("status")).to_contain_text("times as long")
    expect(page.get_by_role("timer")).to_have_text([re.compile(r"\d m?s")] * 2)
    for lane in page.locator("#lanes > div").all():
        assert list(json.loads(lane.locator("pre").inner_text())) == ["stars", "urgent"]


def test_the_race_times_neither_lanes_first_call_and_keeps_each_values_type(page):
    sent = []
    page.on("request", lambda request: sent.append((request.url, request.post_data_json)))
    fill(page, {"kind": {"choices": ["1", "true"], "nullable": True}}, ["a"])
    click(page, "Race")
    expect(page.get_by_role("status")).to_contain_text("times as long")
    assert [body["contexts"] for url, body in sent if url.endswith("/decision")] == [["-"], ["a"]]
    warm_up, timed = [body for url, body in sent if url.endswith("/completions")]
    assert (warm_up["messages"][1]["content"], timed["messages"][1]["content"]) == ("-", "a")
    grammar = timed["response_format"]["json_schema"]["schema"]
    assert grammar["properties"] == {"kind": {"enum": ["1", "true", None]}}


def test_the_races_lanes_get_the_same_examples_and_neither_finds_its_texts_cached(page, server):
    text, sent = "A text of many cache blocks. " * 8, []
    fill(page, URGENT, [text])
    add_example(page, "Help!", '{"urgent": true}')
    page.get_by_label("Reasoning tokens").fill("2")
    page.on("request", lambda request: sent.append((request.url, request.post_data_json)))
    for num_races in (1, 2):
        click(page, "Race")
        expect(page.get_by_role("status")).to_contain_text("Neither lane used the reasoning")
        assert len({body["prompt_cache_key"] for _, body in sent}) == num_races
    decision = [body for url, body in sent if url.endswith("/decision")][-1]
    assert decision["examples"] == [{"context": "Help!", "decision": {"urgent": True}}]
    assert "reasoning_tokens" not in decision
    *_, warm_up, timed = [body for url, body in sent if url.endswith("/completions")]
    assert [turn["content"] for turn in timed["messages"][1:]] == ["Help!", '{"urgent":true}', text]
    assert warm_up["messages"][:-1] == timed["messages"][:-1]

    # The server honours that key in both lanes.
    def count_cached(key):
        chat = server.post("/v1/chat/completions", json=warm_up | key | {"stream": False})
        decided = server.post("/v1/decision", json=decision | key)
        details = chat.json()["usage"]["prompt_tokens_details"] or {}
        return details.get("cached_tokens", 0), decided.json()["usage"]["cached_tokens"]

    assert min(count_cached({})) > 0
    assert count_cached({"prompt_cache_key": "another race"}) == (0, 0)


def test_the_race_goes_on_without_a_text_that_is_too_long_and_says_so(page):
    fill(page, URGENT, ["a", "~" * 20_000])
    click(page, "Race")
    expect(page.get_by_role("status")).to_contain_text("Both lanes left out 1 of the texts")
    expect(page.locator("#generated div")).to_have_count(1)
    expect(page.locator("article .failure")).to_have_text(re.compile("^This text .*; shorten it$"))


@pytest.mark.parametrize(("reason", "message"), [(None, "broke off"), ("length", "cut off")])
def test_a_stream_that_is_cut_has_not_finished_the_race(page, reason, message):
    event = {"choices": [{"delta": {"content": "{"}, "finish_reason": reason}]}
    page.route("**/chat/completions", lambda r: r.fulfill(body=f"data: {json.dumps(event)}\n\n"))
    click(page, "Race")
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("#json-timer")).to_have_text("unfinished")


def test_what_was_typed_outlives_another_preset_and_a_reload(page):
    first, texts = page.get_by_label("Start from").input_value(), ["Two\n\nparagraphs", "b"]
    fill(page, URGENT, texts)
    page.get_by_label("Start from").select_option(index=1)
    assert list_texts(page) != texts
    page.get_by_label("Start from").select_option(label=f"{first} (edited)")
    page.reload()
    expect(page.get_by_label("Schema")).to_have_value(json.dumps(URGENT))
    assert list_texts(page) == texts
    click(page, "Discard edits")
    expect(page.get_by_label("Schema")).to_have_value(re.compile("wants_refund"))
    click(page, "Restore edits")
    assert list_texts(page) == texts


def test_each_answer_stands_beside_its_name_even_if_its_bar_is_hidden(page, server):
    schema = {
        "mean": {"type": "integer", "minimum": 1, "maximum": 41, "aggregate": "mean"},
        "tags": {"choices": list("abcdefgh"), "multi": True, "minItems": 7},
    }
    fill(page, schema, ["a"])
    click(page, "Decide")
    mean, tags = server.decide(schema, ["a"])[0]["decision"].values()
    expect(page.locator("#results h3")).to_have_text([f"mean: {mean}", f"tags: {', '.join(tags)}"])


def test_answers_outlive_edits_and_mistakes_and_say_when_they_are_old(page):
    fill(page, URGENT, ["a", "b"])
    click(page, "Decide")
    click(page, "Copy as curl")
    note, answers = page.get_by_text("from before your edits"), page.locator("article")
    expect(answers).to_have_count(2)
    expect(note).to_be_hidden()
    for number in (0, 1, 0):
        answers.nth(number).get_by_role("button", name="Correct").click()
        page.keyboard.insert_text(" ")
    expect(page.get_by_label("Example's text")).to_have_count(2)
    expect(note).to_be_visible()
    expect(page.locator("#snippet")).to_be_hidden()
    page.get_by_label("Example's answer").first.fill('{"urgent": 1}')
    click(page, "Decide")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(answers).to_have_count(2)
    page.get_by_label("Example's answer").first.fill('{"urgent": true}')
    click(page, "Decide")
    expect(note).to_be_hidden()
    page.get_by_label("Start from").select_option(index=1)
    expect(answers).to_have_count(0)


def test_a_wrong_key_reads_otherwise_than_none(page):
    for key, message in [("", "Enter this server's API key."), ("wrong", "This API key is wrong.")]:
        page.get_by_label("API key").fill(key)
        click(page, "Decide")
        expect_mistake(page, page.get_by_label("API key"), message)


def test_a_full_queue_is_explained(page, server):
    with server.streaming(max_tokens=10_000, user="x" * 4 * QUEUE_TOKENS):
        with page.expect_response("**/v1/decision") as caught:
            click(page, "Decide")
        assert caught.value.status == 429
    expect(page.get_by_role("alert")).to_contain_text("The server is busy")
    wait_for(
        lambda: server.post("/decision", json={"schema": URGENT, "contexts": ["a"]}).is_success
    )


def test_a_starting_server_and_a_stopped_one_are_told_apart(page):
    held = []
    page.route("**/v1/decision", lambda route: held.append(route))
    page.route("**/health", lambda route: route.fulfill(json={"status": "ok", "model": "asleep"}))
    click(page, "Decide")
    expect(page.get_by_role("status")).to_contain_text("The model is starting")
    held[0].abort("connectionrefused")
    expect(page.get_by_role("alert")).to_contain_text("Is the server running?")


def test_the_api_docs_resolve_take_a_key_and_run_their_example(page, server):
    page.goto(f"{server.url}/docs")
    click(page, "Authorize")
    page.locator(".modal-ux input").fill(server.key)
    page.keyboard.press("Enter")
    page.locator(".modal-ux .btn-done").click()
    page.locator('[data-path="/v1/decision"]').click()
    click(page, "Try it out")
    with page.expect_response("**/v1/decision") as caught:
        click(page, "Execute")
    assert caught.value.status == 200
    expect(page.locator(".errors-wrapper")).to_have_count(0)


@pytest.mark.parametrize(("language", "runner"), [("curl", "bash"), ("Python", sys.executable)])
def test_a_copied_call_runs(page, server, key_in_environment, language, runner):
    fill(page, {"f": {"choices": [MARKUP], "description": "null", "nullable": False}}, [MARKUP])
    add_example(page, MARKUP, json.dumps({"f": MARKUP}))
    page.get_by_role("button", name=f"Copy as {language}").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    assert server.key not in code
    assert "examples" in code
    assert MARKUP in subprocess.check_output([runner, "-c", code], text=True)


def test_python_gets_the_schema_in_the_order_that_it_was_typed(page):
    typed = r'{"stars": {"choices": {"5": "a\/b", "3": null, "1": "null"}, "nullable": true}}'
    page.get_by_label("Schema").fill(typed)
    click(page, "Copy as Python")
    literal = re.search("schema = (.*)", page.locator("#snippet").inner_text())[1]
    assert json.dumps(ast.literal_eval(literal)) == json.dumps(json.loads(typed))
