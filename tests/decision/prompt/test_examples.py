"""What the model is shown before a context: a request's examples, and the demonstrations."""

import pytest

from decision.prompt.demonstrations import make_demonstrations
from decision.schema.parse import parse_schema
from tests.support.calibration import make_profile
from tests.support.schemas import DEPENDENT, EXAMPLES
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Holdout, Outcomes, Stage

TEAM = {"team": {"choices": {"sales": "Prices", "tech_help": None}, "nullable": True}}


@pytest.fixture
def read_prompt(decide):
    async def read_prompt(schema, **keys):
        [result] = (await decide(schema, trace=True, **keys))["results"]
        return byte_level().decode(next(iter(result["trace"].values()))["prompt_token_ids"])

    return read_prompt


def as_turns(text, reply):
    return f'user\nText: "{text}"<|im_end|>\n<|im_start|>assistant\n{reply}<|im_end|>'


async def test_each_value_is_demonstrated_by_its_description_or_its_name(read_prompt):
    prompt = await read_prompt(TEAM, demonstrations=True)
    for text, value in [("Prices", "sales"), ("tech help", "tech_help"), ("N/A", "null")]:
        assert as_turns(text, f'{{"team": {value}}}') in prompt
    assert "N/A" not in await read_prompt(TEAM)


@pytest.mark.parametrize(("num_each", "is_demonstrated"), [(2, True), (17, False)])
def test_a_dependent_fields_values_count_together_towards_the_limit(num_each, is_demonstrated):
    choices = {team: [f"{team}{n}" for n in range(num_each)] for team in "ab"}
    schema = {"team": {"choices": [*choices]}, "topic": {"depends_on": "team", "choices": choices}}
    shown = make_demonstrations(parse_schema(schema))
    assert ("team" in shown, "topic" in shown) == (True, is_demonstrated)


async def test_a_phrase_among_the_values_brings_one_worked_example(read_prompt):
    catalogue = (
        "<|im_start|>system\nClassify the user's text. For each field, choose the allowed value"
        ' that matches the text best.\n\n{}"place": One of: "America", "{}"<|im_end|>\n'
        '<|im_start|>user\nText: "Charged twice."<|im_end|>\n<|im_start|>assistant\n{{"place": "'
    )
    example = (
        'Example with another schema. "animal": One of: "cat", "sea lion". "tool": One of:'
        ' "hammer", "spoon", null\nText: "A kitten asleep by the sea" gives {"animal": "cat",'
        ' "tool": null}, because a kitten is a cat. That the text has the word "sea" does not make'
        " it about a sea lion.\n\n"
    )
    for value, shown in [("Peru", ""), ("New Zealand", example)]:
        prompt = await read_prompt({"place": {"choices": [value, "America"]}}, prompt_version=4)
        assert prompt == catalogue.format(shown, value)


async def test_version_2s_demonstrations_give_way_in_a_small_window_unless_asked_for(decide):
    keys = {"instructions": "~" * 1000, "prompt_version": 2}
    assert (await decide(TEAM, prompt_version=2))["demonstrations"]
    assert not (await decide(TEAM, **keys))["demonstrations"]
    assert (await decide(TEAM, demonstrations=True, **keys))["demonstrations"]


async def test_an_example_is_a_turn_of_the_chat_and_part_of_the_shared_prefix(decide, read_prompt):
    prompt = await read_prompt(DEPENDENT, examples=EXAMPLES, demonstrations=False)
    assert as_turns("It froze.", '{"category": "technical", "tags": ["crash"]}') in prompt
    without, given = [(await decide(DEPENDENT, examples=own))["usage"] for own in ([], EXAMPLES)]
    assert given["prompt_tokens"] != without["prompt_tokens"]
    assert given["context_tokens"] == without["context_tokens"]


@pytest.mark.parametrize(
    ("keys", "reply"),
    [
        ({"prompt_version": 1}, 'The best match for topic is "refund".'),
        ({"layout": "question"}, 'assistant\nThe best match is "refund".<|im_end|>'),
    ],
)
async def test_the_other_wordings_show_examples_in_their_own_words(read_prompt, keys, reply):
    assert reply in await read_prompt(DEPENDENT, examples=EXAMPLES[:1], **keys)


async def test_neither_the_order_of_examples_nor_that_of_values_changes_the_prompt(read_prompt):
    turned = DEPENDENT | {"category": {"choices": DEPENDENT["category"]["choices"][::-1]}}
    first = await read_prompt(DEPENDENT, examples=EXAMPLES, demonstrations=True)
    assert first == await read_prompt(turned, examples=EXAMPLES[::-1], demonstrations=True)


async def test_a_decision_serves_as_an_example_nested_or_flat(decide, read_prompt):
    size = {"properties": {"size": {"type": "number", "minimum": 0, "maximum": 1, "step": 0.5}}}
    schema = {"properties": {"box": {"anyOf": [size, {"type": "null"}]}}}
    for decision, reply in [
        ({"box": {"size": 1}}, '{"box": true, "box.size": 1.0}'),
        ({"box": True, "box.size": 0.5}, '{"box": true, "box.size": 0.5}'),
        ({"box": None}, '{"box": false}'),
    ]:
        examples = [{"context": "a", "decision": decision}]
        assert as_turns("a", reply) in await read_prompt(schema, examples=examples)


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        ({"kind": "billing"}, "the schema has no field 'kind'"),
        ({"category": "sales"}, "'category' has 'sales', which is none of 'billing'"),
        ({"category": ["billing"]}, r"'category' has \['billing'\]"),
        ({"days": True}, "'days' has True"),
        ({"tags": "crash"}, "'tags' must be a list"),
        ({"tags": ["crash", "refund"]}, "'tags' cannot be"),
        ({"category": "spam", "topic": "crash"}, "'topic' cannot be 'crash' where 'category' is"),
        ({"category": "billing", "topic": None}, "'topic' cannot be None"),
        ({}, "its decision has no fields"),
    ],
)
async def test_a_wrong_example_is_refused_by_its_index(decide, scorer, decision, message):
    with pytest.raises(InvalidRequestError, match=rf"examples\[2\]: {message}"):
        await decide(DEPENDENT, examples=[*EXAMPLES, {"context": "a", "decision": decision}])
    assert not scorer.calls


async def test_examples_that_do_not_fit_say_so(decide):
    with pytest.raises(InvalidRequestError, match=r"examples: .* 2,048 tokens\. Send fewer"):
        await decide(DEPENDENT, examples=EXAMPLES * 30)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"examples": EXAMPLES[:1]}, "other examples"),
        ({"examples": []}, "other examples"),
        ({"scoring": "forks"}, "scoring 'whole', not 'forks'"),
        ({"demonstrations": True}, "demonstrations False, not True"),
        ({"reasoning_tokens": 4}, "reasoning_tokens 0, not 4"),
    ],
)
async def test_a_profile_is_tied_to_all_that_shaped_its_prompt(decide, keys, cause):
    holdout = Holdout(fields={}, decision=Outcomes(probabilities=[], are_right=[]))
    stage = Stage(weights=make_model().weights, corrections={}, holdout=holdout)
    made_with = {"examples": EXAMPLES, "scoring": "whole", "prompt_version": 2}
    same = {"calibration": make_profile(stage, None, DEPENDENT, **made_with)}
    same["examples"] = EXAMPLES[::-1]
    response = await decide(DEPENDENT, **same)
    assert (response["scoring"], response["demonstrations"]) == ("whole", False)
    with pytest.raises(InvalidRequestError, match=f"the profile was made with {cause}"):
        await decide(DEPENDENT, **same | keys)
