"""Contexts that are read in pieces."""

from itertools import pairwise

import pytest
from more_itertools import unique_justseen

from decision.documents.pieces import Document
from decision.prompt.encoder import Encoder
from tests.support.schemas import AWKWARD
from tests.support.scorer import make_model
from tests.support.wishes import decide_wishing
from treeserve_client.wire.errors import InvalidRequestError

FILLER = [f"My card {n} was charged twice 😀." for n in range(200)]
CLAUSE = "Either side may end it in March."
TEXT = " ".join([*FILLER[:150], CLAUSE, *FILLER[150:]])
SCHEMA = {
    "can_end": {"type": "boolean"},
    "has_fee": {"type": "boolean"},
    "is_plain": {"type": "boolean", "combine": "all"},
    "month": {"type": "span", "nullable": True},
    "season": {"choices": ["spring", "winter"], "nullable": True},
    "kind": {"choices": ["billing", "legal"]},
}
SHAPES = {
    "text": (TEXT, None),
    "record": ({"title": "A contract", "body": TEXT}, "body"),
    "chat": ([{"role": "user", "content": text} for text in (*FILLER[:90], CLAUSE)], 90),
}


def read_clause(message):
    is_there = CLAUSE in message
    return {
        "can_end": is_there,
        "has_fee": False,
        "is_plain": not is_there,
        "month": "March" if is_there else None,
        "season": "spring" if is_there else None,
        "kind": "legal" if is_there else "billing",
        "sentence": CLAUSE,
    }


@pytest.mark.parametrize("shape", SHAPES)
async def test_one_sentence_decides_and_is_placed_in_the_whole(shape):
    context, source = SHAPES[shape]
    keys = {"chunk_tokens": 600, "evidence": 1}
    response, _ = await decide_wishing(read_clause, SCHEMA, [context, "Hello."], **keys)
    long, short = response.results
    expected = {"can_end": True, "has_fee": False, "is_plain": False, "month": "March"}
    assert long.decision == expected | {"season": "spring", "kind": "billing"}
    assert short.decision["month"] is None

    text = {"chat": CLAUSE}.get(shape, TEXT)
    month, [evidence] = long.fields["month"], long.fields["can_end"].evidence
    assert (month.source, text[month.start : month.end]) == (source, "March")
    assert (evidence.source, text[evidence.start : evidence.end]) == (source, CLAUSE)


async def test_any_does_not_come_true_by_length_alone(decide):
    """The hash gives each piece a random answer, so some piece of a long text says yes."""
    schema = {f"f{n}": {"type": "boolean"} for n in range(24)}
    texts = [" ".join(FILLER[:count]) for count in (30, 200)]
    results = (await decide(schema, texts, chunk_tokens=128))["results"]
    medium, long = (sum(f["probabilities"]["true"] for f in r["fields"].values()) for r in results)
    assert long < min(medium + 1, len(schema) / 3)


async def test_the_best_paragraph_is_asked_as_a_short_context_is():
    lines = [" ".join(FILLER[first : first + 5]) for first in range(0, 60, 5)]

    def wish(message):
        """The screening finds the paragraph, and only the plain question gets its number."""
        is_alone = message.startswith(f'Text: "{lines[7]}"') and "Allowed values" not in message
        return {"card": "37" if is_alone else FILLER[37] in message or None}

    schema = {"card": {"type": "span", "nullable": True}}
    response, _ = await decide_wishing(wish, schema, ["\n".join(lines)], chunk_tokens=600)
    assert response.results[0].decision == {"card": "37"}


async def test_windows_are_screened_only_for_the_fields_that_chose_their_piece():
    def wish(message):
        return {"early": FILLER[3] in message, "late": FILLER[196] in message}

    schema = {key: {"type": "boolean"} for key in ["early", "late"]}
    response, scorer = await decide_wishing(wish, schema, [TEXT], chunk_tokens="auto")
    assert response.results[0].decision == {"early": True, "late": True}
    num_questions = [len(query.forks) for _, query, _ in scorer.calls]
    assert [*unique_justseen(num_questions)] == [2, 1, 2]


async def test_examples_may_answer_a_span_that_is_screened():
    schema, examples = (
        {"month": SCHEMA["month"]},
        [{"context": "May", "decision": {"month": "May"}}],
    )
    keys = {"chunk_tokens": 600, "examples": examples}
    response, _ = await decide_wishing(read_clause, schema, [TEXT], **keys)
    assert response.results[0].decision == {"month": "March"}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"evidence": 1},
        {"permutations": 2},
        {"tree_max": 2},
        {"mode": "greedy"},
        {"layout": "question", "prompt_version": 2},
    ],
)
async def test_every_kind_of_field_is_answered_from_pieces(decide, keys):
    schema = AWKWARD | {"season": SCHEMA["season"]}
    if keys.get("mode") != "greedy":
        months = {"spring": ["March", "May"], "winter": ["January"]}
        schema["month"] = {"depends_on": "season", "choices": months, "nullable": True}
    long, short = (await decide(schema, [TEXT[:3000], "Hi"], chunk_tokens=400, **keys))["results"]
    assert long["fields"].keys() == short["fields"].keys() >= {"season"}


async def test_a_short_context_is_answered_as_without_pieces(decide):
    whole, cut = await decide(SCHEMA), await decide(SCHEMA, chunk_tokens="auto")
    assert whole["results"] == cut["results"]


async def test_a_list_gathers_the_spans_of_all_pieces():
    text = " ".join(["See AB-1.", *FILLER[:60], "And XY-2."])
    schema = {"orders": {"type": "span", "multi": True, "pattern": "[A-Z]{2}-[0-9]"}}

    def wish(message):
        return {"orders": [order for order in ("AB-1", "XY-2") if order in message]}

    response, _ = await decide_wishing(wish, schema, [text], chunk_tokens=400)
    answer = response.results[0].fields["orders"]
    assert (answer.value, answer.start) == (["AB-1", "XY-2"], [4, text.index("XY-2")])


@pytest.mark.parametrize("text", [TEXT, "word " * 2000, "字" * 3000])
def test_pieces_fit_overlap_and_leave_nothing_out(text):
    encoder = Encoder(make_model().compiler.spec)
    pieces = Document.read(text, encoder, 160, set()).cut(500)
    places = [piece.place(None, 0, len(piece.write())) for piece in pieces]
    assert max(len(encoder.encode(piece.write())) for piece in pieces) <= 500
    assert (places[0].start, places[-1].end) == (0, len(text.rstrip()))
    assert all(a.start < b.start < a.end for a, b in pairwise(places))


async def test_errors_point_to_pieces_and_name_the_context(decide, scorer):
    with pytest.raises(InvalidRequestError, match="set chunk_tokens or truncate"):
        await decide(SCHEMA, [TEXT])
    with pytest.raises(InvalidRequestError, match=r"contexts\[1\] has about .* outside 'b'"):
        await decide(SCHEMA, ["a", {"a": TEXT, "b": TEXT + "!"}], chunk_tokens=500)
    assert not any(query.forks and len(tokens) > 1500 for tokens, query, _ in scorer.calls)
    with pytest.raises(ValueError, match="chunk_tokens cannot go with truncate"):
        await decide(SCHEMA, chunk_tokens=500, truncate="head")


async def test_a_required_pattern_is_found_where_the_model_sees_nothing():
    text = " ".join([*FILLER[:150], "See AB-1.", *FILLER[150:]])
    schema = {"order": {"type": "span", "pattern": "[A-Z]{2}-[0-9]"}}
    response, _ = await decide_wishing({"order": None}, schema, [text], chunk_tokens=600)
    assert response.results[0].fields["order"].start == text.index("AB-1")
