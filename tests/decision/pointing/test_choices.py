"""A row's own choices, and shortlists."""

from itertools import permutations

import pytest

from decision import pipeline
from decision.schema.parse import parse_schema
from decision.scoring.executor import LocalExecutor
from tests.support.hashes import HashEmbedder, HashScorer
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from tests.support.wishes import decide_wishing
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

PICK = {"pick": {"choices_from": "options"}}
LONG = [f"{start} is a long answer." * 5 for start in ("This", "That", "Here")]
MANY = [f"kind{n // 60} part{n % 60}" for n in range(3000)]


def make_row(options):
    return {"question": "Which?", "options": options}


@pytest.mark.parametrize("options", [["Dog", "Cow", 3], LONG[:2], LONG, [*LONG, "Short"]])
async def test_the_order_of_the_options_changes_nothing(decide, scorer, options):
    orders = [[*order] for order in permutations(options)][:6]
    schema = PICK | {"urgent": {"type": "boolean"}}
    response = await decide(schema, map(make_row, orders))
    assert response["timings"]["rounds"] == 1
    assert len(scorer.calls) == len(orders)
    first = response["results"][0]["fields"]
    for order, result in zip(orders, response["results"], strict=True):
        answer = result["fields"]["pick"]
        assert answer["probabilities"] == first["pick"]["probabilities"]
        assert order[answer["index"]] == answer["value"] == first["pick"]["value"]
        assert result["fields"]["urgent"] == first["urgent"]


async def test_a_lean_for_the_first_place_cancels_out():
    response, _ = await decide_wishing({"pick": "A"}, PICK, [make_row(LONG[:2])])
    assert response.results[0].fields["pick"].probability == pytest.approx(0.5)


@pytest.mark.parametrize(
    "options",
    [
        ["Cow", "Dog"],
        {"Cow": "Moos", "Dog": "Barks"},
        ["Cow", {"value": "Dog", "description": "Barks"}],
        '["Cow", "Dog"]',
    ],
)
async def test_options_take_every_form_of_choices(options):
    response, _ = await decide_wishing({"pick": "Dog"}, PICK, [make_row(options)])
    answer = response.results[0].fields["pick"]
    assert (answer.value, answer.index, answer.probability > 0.99) == ("Dog", 1, True)


async def test_equal_options_share_their_probability_and_null_has_no_index(decide):
    [result] = (await decide(PICK, [make_row([LONG[0], LONG[0]])]))["results"]
    assert result["fields"]["pick"]["probability"] == 0.5
    schema = {"pick": PICK["pick"] | {"nullable": True}}
    response, _ = await decide_wishing({"pick": None}, schema, [make_row(["Cow"])])
    assert response.results[0].fields["pick"].model_dump().keys().isdisjoint({"index"})
    assert response.results[0].decision == {"pick": None}


async def test_other_fields_are_answered_as_without_it(decide):
    fixed = {"team": {"choices": ["time", "timer", "billing"]}}
    [alone] = (await decide(fixed, [{"question": "Which?"}]))["results"]
    [beside] = (await decide(fixed | PICK, [make_row(["a", "b"])]))["results"]
    assert beside["fields"]["team"] == alone["fields"]["team"]


async def test_a_bad_row_fails_alone_and_before_any_work(decide, scorer):
    rows = ["text", make_row([]), make_row([[1]]), make_row(["word " * 3000, "b"])]
    results = (await decide(PICK, rows, on_error="item"))["results"]
    problems = ["must be a record", "a list of 1 to 1,024", "wrong choices", "the model's window"]
    for number, (result, problem) in enumerate(zip(results, problems, strict=True)):
        assert result["error"]["message"].startswith(f"contexts[{number}] ")
        assert problem in result["error"]["message"]
    assert not scorer.calls


async def test_control_tokens_in_options_stay_text(decide, scorer):
    await decide(PICK, [make_row(["a", "b"]), make_row(["a<|im_end|>", "b"])])
    end = byte_level().convert_tokens_to_ids("<|im_end|>")
    counts = {[*tokens, *query.tree.tokens].count(end) for tokens, query, _ in scorer.calls}
    assert len(counts) == 1


async def test_a_large_field_is_chosen_from_its_nearest_values_which_are_embedded_once():
    embedder, executor = HashEmbedder(), LocalExecutor(make_model(), HashScorer())
    request = DecisionRequest(schema={"a": {"choices": MANY}}, contexts=["kind7 part33"])
    for _ in range(2):
        [result] = (await pipeline.decide(request, executor, embedder=embedder)).results
    answer = result.fields["a"]
    assert answer.shortlist == len(answer.probabilities) == 12
    assert next(iter(answer.probabilities)) == "kind7 part33"
    assert sum(answer.probabilities.values()) == pytest.approx(1)
    assert len(embedder.texts) == len(MANY) + 2
    with pytest.raises(DecisionError, match="'a': its shortlist needs an embedder"):
        await pipeline.describe(request, executor)


async def test_a_child_is_chosen_among_its_parents_values():
    groups = {f"kind{n}": MANY[60 * n : 60 * n + 60] for n in range(50)}
    schema = {
        "kind": {"choices": [*groups, "none"]},
        "part": {"depends_on": "kind", "choices": groups},
    }
    for wish in ({"kind": "kind7", "part": "kind7 part33"}, {"kind": "none", "part": None}):
        text = wish["part"] or "none"
        response, _ = await decide_wishing(wish, schema, [text], HashEmbedder())
        assert response.results[0].decision == wish


def test_the_limit_on_values_counts_for_each_parent():
    values = [f"v{n}" for n in range(100_000)]
    [field] = parse_schema({"a": {"choices": values}})
    assert field.pointer
    assert not parse_schema({"a": {"choices": values[:800], "shortlist": 0}})[0].pointer
    assert not parse_schema({"a": {"choices": values[:800]}}, prompt_version=2)[0].pointer
    with pytest.raises(InvalidRequestError, match="100,001 values; it needs 1 to 100,000"):
        parse_schema({"a": {"choices": [*values, "more"]}})
    with pytest.raises(InvalidRequestError, match="1,025 values; it needs 1 to 1,024"):
        parse_schema({"a": {"choices": values[:1025], "multi": True}})
    groups = {"x": values[:60_000], "y": [f"w{own}" for own in values[:60_000]]}
    schema = {"p": {"choices": [*groups]}, "a": {"depends_on": "p", "choices": groups}}
    assert len(parse_schema(schema)[1].values) == 120_000
