import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decision import pipeline
from decision.scoring.executor import LocalExecutor
from decision.scoring.pointing.passages import Passage, find_sentences
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from tests.support.wishes import decide_wishing
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

SPAN = {"type": "span", "nullable": True}
ORDER = SPAN | {"pattern": "[A-Z]{2}-[0-9]+"}


async def find(wanted, context, spec=SPAN, **keys):
    response, _ = await decide_wishing({"x": wanted}, {"x": spec}, [context], **keys)
    return response.results[0].fields["x"]


@pytest.mark.parametrize("layout", ["catalogue", "question"])
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("👩‍👩‍👧 Hi 🇳🇴, pay $49.90 now.", "$49.90"),
        ("Thumbs 👍🏽 up", "👍🏽"),
        ("我明天要去北京开会。", "北京"),
        ("Я живу в Санкт-Петербурге уже год", "Санкт-Петербурге"),
        ("मैं नई दिल्ली में हूँ", "नई दिल्ली"),
        ('He said "no\\yes"\r\nand left.', '"no\\yes"\r\nand'),
        ("the cat, the dog, the cow, the pig, the hen, the red fox, the red hat", "the red hat"),
        ("go go go go go now", "go"),
    ],
)
async def test_a_span_is_found_at_its_offsets_in_any_script(text, wanted, layout):
    answer = await find(wanted, text, layout=layout)
    assert text[answer.start : answer.end] == answer.value
    assert (answer.value, answer.probability > 0.9) == (wanted, True)


@settings(max_examples=40)
@given(st.text(min_size=1, max_size=40).filter(str.strip), st.booleans())
async def test_any_answer_is_a_piece_of_the_text(text, is_list):
    spec = {"type": "span", "multi": is_list, "max_words": 2}
    request = DecisionRequest(schema={"x": spec}, contexts=[f"a {text}"], evidence=2)
    response = await pipeline.decide(request, LocalExecutor(make_model(), HashScorer()))
    answer, text = response.results[0].fields["x"], request.contexts[0]
    places = zip(answer.start, answer.end, strict=True) if is_list else [(answer.start, answer.end)]
    assert [text[start:end] for start, end in places] == (
        answer.value if is_list else [answer.value]
    )
    assert all(text[own.start : own.end] == own.text for own in answer.evidence)


async def test_it_takes_two_passes_over_one_context_and_a_pattern_one():
    schema, text = {"x": SPAN, "urgent": {"type": "boolean"}}, "Refund AB-1 or else XY-22."
    response, scorer = await decide_wishing({"x": "XY-22", "urgent": True}, schema, [text])
    assert response.results[0].decision == {"x": "XY-22", "urgent": True}
    [first, second] = (context for context, *_ in scorer.calls)
    assert first == second

    response, scorer = await decide_wishing({"x": "XY-22"}, {"x": ORDER}, [text])
    assert len(scorer.calls) == 1
    assert response.results[0].fields["x"].probabilities.keys() == {"AB-1", "XY-22", "null"}


async def test_every_branch_has_the_tokens_of_its_whole_text():
    schema = {"x": SPAN, "y": {"choices_from": "o"}, "urgent": {"type": "boolean"}}
    context = {"text": "My card was charged twice.", "o": ["time", "timer"]}
    _, scorer = await decide_wishing({"x": "charged twice."}, schema, [context], evidence=1)
    tokenizer = byte_level()
    for tokens, query, _ in scorer.calls:
        for fork in query.forks:
            path = [*tokens, *fork.path, fork.choices[0]]
            assert (
                tokenizer.encode(tokenizer.decode(path), add_special_tokens=False)[:-2] == path[:-2]
            )


async def test_null_is_what_the_model_wants_or_any_words_that_the_text_lacks():
    for wanted in (None, "unknown"):
        answer = await find(wanted, "Is it warm here?")
        assert (answer.value, answer.start, answer.probability > 0.9) == (None, None, True)
    assert (await find("AB-1", "No order", ORDER)).value is None
    with pytest.raises(InvalidRequestError, match="has nothing that 'x' could quote"):
        await find("AB-1", "No order", ORDER | {"nullable": False})


async def test_a_span_names_its_source():
    record = {"subject": "Oslo", "body": "From Oslo to Rome", "zip": 2134}
    assert (await find("Rome", record)).source == "body"
    assert (await find("2134", record)).source == "zip"
    answer = await find("Oslo", record, SPAN | {"source": "body"})
    assert (answer.source, answer.start) == ("body", 5)
    chat = [{"role": "user", "content": "Hi"}, {"role": "user", "content": "To Rome"}]
    answer = await find("Rome", chat)
    assert (answer.source, answer.start, answer.end) == (1, 3, 7)


async def test_a_model_that_wants_more_words_has_not_chosen_the_longest_span():
    answer = await find("one two three", "one two three", SPAN | {"max_words": 2})
    assert answer.probabilities["one two"] < 0.01


@pytest.mark.parametrize("spec", [{"type": "span"}, {"type": "span", "pattern": "[A-Z][a-z]+"}])
async def test_a_list_has_each_span_in_the_texts_order(spec):
    text, spec = "so Ann met Bob and then Cy in Rome", spec | {"multi": True}
    answer = await find(["Ann", "Bob", "Cy"], text, spec)
    assert (answer.value, answer.start) == (["Ann", "Bob", "Cy"], [3, 11, 24])
    assert (await find([], text, spec)).value == []


async def test_evidence_is_the_sentence_that_the_model_would_quote():
    text = "Hi there. Hi again! Refund me 😀 today. Bye."
    schema = {"refund": {"type": "boolean"}, "x": SPAN}
    wish = {"refund": True, "x": "again", "sentence": "Refund me 😀 today."}
    response, scorer = await decide_wishing(wish, schema, [text], evidence=2)
    refund, span = response.results[0].fields.values()
    first, second = refund.evidence
    assert (first.text, first.start, first.end) == ("Refund me 😀 today.", 20, 38)
    assert first.probability > 0.9 > second.probability
    assert span.evidence[0].text == "Hi again!"
    tokens, query, _ = scorer.calls[-1]
    assert '"refund" is true' in byte_level().decode([*tokens, *query.forks[0].path])


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Smith paid $4.50 to the U.S. Army.", 'He said "Go!"', "Why?"],
        ["你好。", "我要退款！", "好吗？"],  # noqa: RUF001
        ["1. Fees are due.", "2.1. It may end.", "3."],
        ["A line that was\nwrapped."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    text = ("" if "你好。" in sentences else " ").join(sentences)
    assert [own.text for own in find_sentences(Passage(None, text))] == sentences


@pytest.mark.parametrize(
    ("spec", "keys", "problem"),
    [
        (SPAN | {"pattern": "("}, {}, "pattern: missing"),
        (SPAN | {"pattern": "(a{999}){999}"}, {}, "counts in braces are too large"),
        (SPAN | {"pattern": "(a|aa)+$"}, {}, "takes too long to search"),
        (SPAN | {"max_words": 129}, {}, "max_words"),
        (SPAN | {"source": "body"}, {}, "must be a record with the key 'body'"),
        (SPAN | {"combine": "mean"}, {}, "combine"),
        (SPAN, {"truncate": "head"}, "its span cannot go with truncate, but with chunk_tokens"),
        (SPAN, {"prompt_version": 2}, "its span cannot go with prompt_version 2"),
        ({"type": "string"}, {}, "use the type span"),
    ],
)
async def test_mistakes_are_named(spec, keys, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        await find(None, "a" * 60 + "!", spec, **keys)


async def test_an_example_shows_its_quotes():
    examples = [{"context": "To Oslo", "decision": {"x": "Oslo"}}]
    _, scorer = await decide_wishing({}, {"x": SPAN}, ["To Rome"], examples=examples)
    assert '{"x": "Oslo"}' in byte_level().decode(scorer.calls[0][0])


@pytest.mark.parametrize(
    ("num_spans", "text", "is_asked"),
    [(1, "Rain?", True), (9, "Rain?", False), (9, "Rain? " * 99, True), (9, "Дождь?", True)],
)
async def test_the_question_follows_the_text_unless_that_is_short_and_plain(
    num_spans, text, is_asked
):
    messages = []
    schema = {f"f{n}": {"type": "span", "nullable": True} for n in range(num_spans)}
    await decide_wishing(lambda message: messages.append(message) or {}, schema, [text])
    assert {"Question:" in message for message in messages} == {is_asked}
