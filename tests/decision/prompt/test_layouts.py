import pytest

from tests.support.replay import assert_replays
from tests.support.schemas import AWKWARD
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import InvalidRequestError

REFUND = {"type": "boolean", "question": "Do they want a refund?"}


def first_fields(response):
    return response["results"][0]["fields"]


async def test_questions_replay_from_their_trace_and_take_one_pass(decide, scorer):
    response = await decide(AWKWARD, layout="question", trace=True)
    assert_replays(response, scorer.next_logprobs)
    assert len(scorer.calls) == 1


async def test_a_question_depends_on_neither_its_name_nor_the_others(decide):
    alone = first_fields(await decide({"a": REFUND}, layout="question"))
    among = first_fields(await decide(AWKWARD | {"b": REFUND, "c": REFUND}, layout="question"))
    assert alone["a"] == among["b"] == among["c"]


@pytest.mark.parametrize(
    ("num_values", "keys", "reply"),
    [
        (32, {}, '{"kind": "'),
        (33, {}, 'The best match for kind is "'),
        (33, {"examples": [{"context": "a", "decision": {"kind": "a0"}}]}, '{"kind": "'),
        (33, {"prompt_version": 3}, '{"kind": "'),
    ],
)
async def test_one_of_many_values_is_named_in_a_sentence(decide, scorer, num_values, keys, reply):
    schema = {"kind": {"choices": [f"{'ab'[n % 2]}{n}" for n in range(num_values)]}, "a": REFUND}
    response = await decide(schema, trace=True, demonstrations=False, **keys)
    assert_replays(response, scorer.next_logprobs)
    traces = response["results"][0]["trace"].values()
    kind, flag = (byte_level().decode(own["prompt_token_ids"]) for own in traces)
    assert kind.endswith(reply)
    assert '{"a":' in flag[-8:]


async def test_in_a_catalogue_it_does(decide):
    alone = first_fields(await decide({"a": REFUND}))
    assert alone["a"] != first_fields(await decide(AWKWARD | {"a": REFUND}))["a"]


@pytest.mark.parametrize("layout", ["catalogue", "question"])
async def test_the_model_reads_every_description(decide, layout):
    spec = {"choices": {"a": "[1]", "b": None}, "description": "[2]"}
    schema = {"description": "[3]", "properties": {"one": spec, "many": spec | {"multi": True}}}
    response = await decide(schema, layout=layout, instructions="[4]", trace=True)
    for variable in ("one", 'many["a"]'):
        prompt = byte_level().decode(response["results"][0]["trace"][variable]["prompt_token_ids"])
        assert all(f"[{n}]" in prompt for n in (1, 2, 3, 4))


async def test_questions_need_to_fit_the_window_only_one_at_a_time(decide):
    schema = {f"f{n}": {"type": "boolean", "description": "~" * 1000} for n in range(5)}
    assert len(first_fields(await decide(schema, layout="question"))) == 5
    schema["long"] = {"type": "boolean", "description": "~" * 3000}
    with pytest.raises(InvalidRequestError, match=r"'long': its question takes 3,\d+ tokens"):
        await decide(schema, layout="question")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, [" true}", " false}"]),
        ({"prompt_version": 1}, [" true.", " false."]),
        ({"layout": "question"}, ["Yes.", "No."]),
    ],
)
@pytest.mark.parametrize("choices", [[True, False], [False, True]])
async def test_a_boolean_keeps_its_meaning_in_either_order(decide, keys, words, choices):
    response = await decide({"a": {"choices": choices}}, trace=True, **keys)
    trace = response["results"][0]["trace"]["a"]
    for key, word in zip(["true", "false"], words, strict=True):
        assert byte_level().decode(trace["prompt_token_ids"] + trace["paths"][key]).endswith(word)
