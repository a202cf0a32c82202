"""Schemas as pydantic and people write them: references, unions, objects and lists."""

import json
import math
import re
from enum import IntEnum, StrEnum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from decision.answers.aggregate import choose_labels
from decision.schema.parse import parse_schema
from treeserve_client.wire.errors import InvalidRequestError


class Topic(StrEnum):
    """What it is about."""

    CARD = "card"
    LOAN = "loan"
    FEES = "fees"


class Level(IntEnum):
    LOW = 1
    HIGH = 10


class Customer(BaseModel):
    """Who wrote."""

    is_angry: bool
    level: Level | None = None


class Ticket(BaseModel):
    """Triage for a bank."""

    topic: Topic = Field(alias="Topic", description="The main one.")
    stars: Annotated[int, Field(gt=0, lt=4)] | None
    version: Literal[2]
    customer: Customer
    partner: Customer | None
    tags: set[Topic] = Field(min_length=1, max_length=2)
    flags: list[Literal["spam", "legal"]] | None


class Thread(BaseModel):
    is_open: bool
    reply: "Thread | None"


def fields_of(**annotations):
    return parse_schema(create_model("Model", **annotations).model_json_schema())


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Topic, '"card" "loan" "fees"'),
        (Level, "1 10"),
        (Level | None, "1 10 null"),
        (Literal["a"], '"a"'),
        (Literal["a", 1, None], '"a" 1 null'),
        (Literal["card", "other"] | Topic, '"card" "other" "loan" "fees"'),
        (bool | Literal["unsure"], 'true false "unsure"'),
        (None, "null"),
        (Annotated[int, Field(gt=0, le=2)] | None, "1 2 null"),
        (Annotated[int, Field(ge=0, gt=1, le=9, lt=4)], "2 3"),
        (Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)], "0.25 0.50 0.75"),
        (Annotated[float, Field(gt=0.1, lt=0.6, multiple_of=0.25)], "0.25 0.50"),
    ],
)
def test_allowed_values(annotation, expected):
    assert list(fields_of(f=(annotation, ...))[0].texts) == expected.split()


@pytest.mark.parametrize(
    ("compact", "json_schema"),
    [
        ({"type": "boolean", "nullable": True}, {"type": ["boolean", "null"]}),
        ({"choices": ["a"], "nullable": True}, {"type": ["string", "null"], "enum": ["a", None]}),
        (
            {"choices": ["a", "b"], "multi": True, "maxItems": 1, "description": "D"},
            {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 1, "description": "D"},
        ),
        (
            {"choices": {"a": "First.", "b": None}, "description": "D"},
            {
                "oneOf": [{"const": "a", "description": "First."}, {"const": "b"}],
                "description": "D",
            },
        ),
        (
            {"choices": [{"value": 1, "description": "Low."}, 2]},
            {"type": "integer", "anyOf": [{"const": 1, "description": "Low."}, {"const": 2}]},
        ),
    ],
)
def test_the_compact_form_says_the_same(compact, json_schema):
    assert parse_schema({"f": compact}) == parse_schema({"properties": {"f": json_schema}})


def test_nested_fields_are_named_by_path_and_inherit_descriptions():
    described = {f.name: f.description for f in parse_schema(Ticket.model_json_schema())}
    assert described == {
        "Topic": "The main one.",
        "stars": "",
        "version": "",
        "customer.is_angry": "Who wrote.",
        "customer.level": "Who wrote.",
        "partner": "Who wrote.",
        "partner.is_angry": "Who wrote.",
        "partner.level": "Who wrote.",
        "tags": "What it is about.",
        "flags": "",
    }


@pytest.mark.parametrize("layout", ["catalogue", "question"])
@pytest.mark.parametrize("mode", ["tree", "greedy"])
async def test_every_decision_is_an_instance_of_the_model(decide, layout, mode):
    contexts = [f"text {n}" for n in range(30)]
    response = await decide(Ticket.model_json_schema(), contexts, layout=layout, mode=mode)
    tickets = [
        Ticket.model_validate_json(json.dumps(result["decision"]), strict=True)
        for result in response["results"]
    ]
    assert {ticket.partner is None for ticket in tickets} == {True, False}
    assert {len(ticket.flags) for ticket in tickets} == {0, 1, 2}


async def test_each_label_has_its_own_probability(decide):
    schema = {"tags": {"choices": list("abcdef"), "multi": True}}
    [result] = (await decide(schema, trace=True))["results"]
    field = result["fields"]["tags"]
    chances = field["probabilities"]
    assert list(chances) == list("abcdef")
    assert field["value"] == [label for label in chances if chances[label] > 0.5]
    assert field["probability"] == pytest.approx(math.prod(max(p, 1 - p) for p in chances.values()))
    assert list(result["trace"]['tags["a"]']["paths"]) == ["true", "false"]


@pytest.mark.parametrize(
    ("counts", "expected"), [(range(4), {1, 2}), (range(2), {2}), (range(3, 5), {0, 1, 2})]
)
def test_the_likeliest_labels_are_kept_within_the_allowed_count(counts, expected):
    assert choose_labels([0.4, 0.6, 0.9, 0.1], counts) == expected


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (str, "no finite set of answers: give it choices (a Literal or an Enum"),
        (str | None, "no finite set of answers"),
        (list[str], "no finite set of answers"),
        (int, "needs minimum and maximum (ge and le"),
        (Annotated[float, Field(ge=0, le=1)], "needs step (multipleOf"),
        (Annotated[int, Field(gt=1, lt=2)], "no multiple of 1"),
        (dict[str, bool], "object with properties"),
        (tuple[bool, bool], "prefixItems: unknown key"),
        (list[Customer], "give each its own field"),
        (Customer | bool, "give each its own field"),
        (Annotated[list[Topic], Field(min_length=4)], "above the number of labels"),
    ],
)
def test_a_field_that_is_not_finite_is_refused_by_its_path(annotation, message):
    inner = create_model("Inner", bad=(annotation, ...))
    with pytest.raises(InvalidRequestError, match=f"'outer.bad': .*{re.escape(message)}"):
        fields_of(outer=(inner, ...))


def doubling(make, leaf):
    """A few hundred bytes that expand to a billion leaves."""
    defs = {str(n): make({"$ref": f"#/$defs/{n + 1}"}) for n in range(15)} | {"15": leaf}
    return {"$defs": defs, "properties": {"f": {"$ref": "#/$defs/0"}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Thread.model_json_schema(), "'reply.reply.*holds itself"),
        ({"f": {"$ref": "#/f"}}, "refers to itself"),
        ({"f": {"$ref": "#/$defs/Lost"}}, "points to nothing"),
        ({"f": {"$ref": "other.json#/a"}}, "must point into this schema"),
        ({"f": {"allOf": [{"enum": [1]}, {"enum": [2]}]}}, "'enum' is given twice"),
        ({"f": {"anyOf": [{"const": 1}], "not": {"const": 1}}}, "not: unknown key"),
        ({"a.b": {"const": 1}, "a": {"properties": {"b": {"const": 1}}}}, "the same name"),
        (
            doubling(lambda ref: {"properties": dict.fromkeys("abcd", ref)}, {"const": 1}),
            "more than 256 fields",
        ),
        (doubling(lambda ref: {"anyOf": [ref] * 4}, {"const": 1}), "references expand to over"),
        (
            doubling(lambda ref: {"anyOf": [ref] * 4}, {"required": ["a"] * 10**5}),
            "references expand to over",
        ),
        ({"properties": {"f": {"$ref": "F"}}, "$defs": [{}] * 10**5}, "references expand to over"),
        (
            doubling(lambda r: {"properties": dict.fromkeys("ab", r)}, {"const": "x" * 2**20}),
            "expands to over 16,777,216 characters",
        ),
    ],
)
def test_bad_references_are_refused(schema, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_schema(schema)
