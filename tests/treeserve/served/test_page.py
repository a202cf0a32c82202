"""The page in headless Chromium."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>it's $HOME</b>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(browser, server):
    """With the key typed in. It must load nothing from elsewhere, and throw nothing."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions) as context:
        page, urls, errors = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(server.key)
        yield page
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


def fill(page, schema, texts):
    page.get_by_label("Schema").fill(json.dumps(schema))
    page.get_by_label("Texts").fill("\n".join(texts))


def test_by_keyboard_the_bars_show_the_servers_probabilities(page, server):
    schema = {"kind": {"choices": ["a", "b"]}}
    for text in ("", json.dumps(schema), "Charged twice."):
        page.keyboard.press("Tab")
        page.keyboard.press("Control+a")
        page.keyboard.insert_text(text)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    kind = server.decide(schema, ["Charged twice."])[0]["fields"]["kind"]
    expect(page.locator(".chosen")).to_have_text(f"{kind['value']}{kind['probability']:.1%}")
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert widths[0] / sum(widths) == pytest.approx(kind["probability"], abs=0.02)


def test_every_example_runs_on_a_narrow_screen(page):
    page.set_viewport_size({"width": 320, "height": 640})
    for name in page.locator("option").all_inner_texts():
        page.get_by_label("Example").select_option(name)
        page.get_by_role("button", name="Decide").click()
        texts = page.get_by_label("Texts").input_value().splitlines()
        expect(page.locator("article:has(.bar) h2")).to_have_text(texts)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_markup_shows_as_text(page):
    fill(page, {MARKUP: {"choices": [MARKUP, "b"]}}, [MARKUP])
    page.keyboard.press("Control+Enter")
    expect(page.locator("#results").get_by_text(MARKUP)).to_have_count(3)
    assert page.locator("#results img, #results b").count() == 0


def test_mistakes_are_explained(page):
    fill(page, {"name": {"type": "string"}}, ["a"])
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("'name': has no finite set")
    page.get_by_label("Schema").fill("{")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("The schema is not JSON")


def test_the_race_generates_the_same_fields(page):
    fill(page, {"stars": {"choices": [1, 2]}, "urgent": {"type": "boolean"}}, ["a"])
    page.get_by_role("button", name="Race").click()
    expect(page.get_by_role("status")).to_contain_text("times as long")
    expect(page.get_by_role("timer")).to_have_text([re.compile(r"\d m?s")] * 2)
    assert list(json.loads(page.locator("#generated").inner_text())) == ["stars", "urgent"]


@pytest.mark.parametrize(("language", "runner"), [("curl", "bash"), ("Python", sys.executable)])
def test_a_copied_call_runs(page, server, key_in_environment, language, runner):
    fill(page, {"f": {"choices": [MARKUP], "description": "null", "nullable": False}}, [MARKUP])
    page.get_by_role("button", name=f"Copy as {language}").click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert server.key not in code
    assert MARKUP in subprocess.check_output([runner, "-c", code], text=True)
