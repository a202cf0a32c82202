"""Fields that depend on another, by `depends_on` and in unions."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

from decision.schema.parse import parse_schema
from tests.support.calibration import make_profile
from tests.support.replay import assert_replays, replay
from tests.support.schemas import DEPENDENT, TOPICS
from tests.support.scorer import make_model
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Correction, Holdout, Outcomes, Stage

CONTEXTS = [f"Ticket {n}" for n in range(40)]
PARENT = {"a": {"choices": ["x", "y"]}}


def assert_allowed(decision):
    topics = list(TOPICS.get(decision["category"], [None]))
    assert decision["topic"] in topics
    assert decision["days"] in DEPENDENT["days"]["choices"].get(decision["topic"], [None])
    assert set(decision["tags"]) <= set(topics) - {None}


@pytest.mark.parametrize(
    "keys", [{}, {"prompt_version": 1}, {"layout": "question"}, {"scoring": "whole"}], ids=str
)
async def test_decisions_are_allowed_and_probabilities_marginal(decide, scorer, keys):
    response = await decide(DEPENDENT, CONTEXTS, trace=True, **keys)
    assert_replays(response, scorer.next_logprobs, tolerance=1e-6)
    assert response["timings"]["rounds"] == 1
    for result in response["results"]:
        assert_allowed(result["decision"])
        fields = result["fields"]
        assert fields["topic"]["probabilities"]["null"] == pytest.approx(
            fields["category"]["probabilities"]["spam"]
        )
    assert len({result["decision"]["category"] for result in response["results"]}) > 1


async def test_a_child_takes_its_likeliest_value_given_the_parents(decide, scorer):
    for result in (await decide(DEPENDENT, CONTEXTS, trace=True))["results"]:
        category, topic = (result["decision"][name] for name in ("category", "topic"))
        if topic:
            given = replay(result["trace"][f'topic|category="{category}"'], scorer.next_logprobs)
            assert topic == max(given, key=given.get)


async def test_no_profile_and_no_average_of_orders_gives_a_forbidden_combination(decide):
    corrections = {"topic": Correction(method="bias", bias=[0, 0, 0, 50.0, 0])}
    holdout = Holdout(fields={}, decision=Outcomes(probabilities=[], are_right=[]))
    stage = Stage(weights=make_model().weights, corrections=corrections, holdout=holdout)
    keys = {"permutations": 2, "prompt_version": 2}
    profile = make_profile(stage, schema=DEPENDENT, **keys)
    for own in (keys, keys | {"calibration": profile}):
        results = (await decide(DEPENDENT, CONTEXTS, **own))["results"]
        for result in results:
            assert_allowed(result["decision"])
    assert all(r["fields"]["topic"]["probabilities"]["crash"] > 0.99 for r in results)

    moved = DEPENDENT | {"days": DEPENDENT["days"] | {"choices": {"refund": [7], "other": [30, 1]}}}
    with pytest.raises(InvalidRequestError, match="another schema"):
        await decide(moved, calibration=profile, **keys)


def test_a_child_may_stand_before_its_parent():
    backwards = parse_schema(dict(reversed(DEPENDENT.items())))
    assert set(backwards) == set(parse_schema(DEPENDENT))


def test_a_child_is_never_null_if_every_value_of_its_parent_has_choices():
    flag = {"a": {"type": "boolean"}}
    _, child = parse_schema(
        flag | {"b": {"depends_on": "a", "choices": {"true": [1], "false": [2]}}}
    )
    assert child.values == [1, 2]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"b": {"depends_on": "c", "choices": {"x": [1]}}}, "'b': depends_on: 'c' must name"),
        ({"b": {"depends_on": "b", "choices": {"x": [1]}}}, "does not depend on this one"),
        ({"b": {"depends_on": ["a"], "choices": {"x": [1]}}}, "must name another field"),
        ({"b": {"depends_on": "a", "choices": [1]}}, "choices must map values of 'a'"),
        ({"b": {"depends_on": "a", "choices": {"z": [1]}}}, "'z' is no value of 'a'"),
        ({"b": {"depends_on": "a", "choices": {"x": []}}}, "'b': has 0 values"),
        ({"b": {"depends_on": "a", "choices": {"x": [1], "y": ["1"]}}}, "are the same value"),
        (
            {
                "a": {"choices": ["x"], "multi": True},
                "b": {"depends_on": "a", "choices": {"x": [1]}},
            },
            "one value at a time",
        ),
    ],
)
def test_a_bad_dependence_is_refused(schema, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_schema(PARENT | schema)


def test_a_chain_that_does_not_multiply_its_cases_may_have_32_links():
    link = {"choices": {"x": ["x", "y"]}}
    chain = {f"f{n + 1}": link | {"depends_on": f"f{n}"} for n in range(32)}
    assert len(parse_schema({"f0": PARENT["a"]} | chain)) == 33


async def test_dependent_fields_are_never_greedy(decide):
    fields = (await decide(DEPENDENT, tree_max=0))["results"][0]["fields"]
    assert all(field["tree"] for field in fields.values())
    with pytest.raises(InvalidRequestError, match="dependence between fields needs mode tree"):
        await decide(DEPENDENT, mode="greedy")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Collar(Strict):
    size: Literal["small", "large"]


class BlackCat(Strict):
    """Purrs."""

    kind: Literal["cat"]
    colour: Literal["black"]
    age: int = Field(ge=10, le=12)


class WhiteCat(Strict):
    kind: Literal["cat"]
    colour: Literal["white"]
    is_deaf: bool


class Dog(Strict):
    kind: Literal["dog", "puppy"]
    age: int = Field(ge=0, le=2)
    collar: Collar | None
    tricks: list[Literal["sit", "roll"]] = Field(min_length=1)


class Fish(Strict):
    kind: Literal["fish"]


Cat = Annotated[BlackCat | WhiteCat, Field(discriminator="colour")]
Pet = Annotated[Cat | Dog | Fish, Field(discriminator="kind")]


class Owner(Strict):
    pet: Pet | None


class Undeclared(Strict):
    pet: Dog | Fish


@pytest.mark.parametrize(
    ("model", "num_shapes"), [(Owner, 5), (RootModel[Pet], 4), (Undeclared, 2)]
)
async def test_a_union_gives_instances_of_each_of_its_variants(decide, model, num_shapes):
    response = await decide(model.model_json_schema(), [f"Pet {n}" for n in range(200)])
    pets = [model.model_validate_json(json.dumps(r["decision"])) for r in response["results"]]
    assert (
        len({type(getattr(pet, "pet", getattr(pet, "root", None))) for pet in pets}) == num_shapes
    )


def test_a_variants_docstring_describes_its_tag():
    kind = parse_schema(RootModel[Pet].model_json_schema())[0]
    assert dict(zip(kind.values, kind.notes, strict=True))["cat"] == "Purrs."


def test_a_member_cannot_be_a_list_in_only_one_variant():
    class Seal(Strict):
        kind: Literal["seal"]
        tricks: bool

    with pytest.raises(InvalidRequestError, match=r"'tricks': is a list.* but not in all"):
        parse_schema(RootModel[Dog | Seal].model_json_schema())
