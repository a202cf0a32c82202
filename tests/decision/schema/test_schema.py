import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decision.schema.parse import parse_schema
from treeserve_client.wire.errors import InvalidRequestError


def texts(**spec):
    return list(parse_schema({"f": spec})[0].texts)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"type": "boolean"}, "true false"),
        ({"type": "enum", "choices": ["a", "é"]}, '"a" "é"'),
        ({"type": "choice", "enum": ["a", 1, None]}, '"a" 1 null'),
        ({"type": "selection", "choices": [True, 1]}, "true 1"),
        ({"type": "string", "enum": ["a"], "title": "F", "x-other": 1}, '"a"'),
        ({"type": "integer", "enum": [3, 1]}, "3 1"),
        ({"type": "integer", "minimum": -1, "maximum": 1}, "-1 0 1"),
        ({"type": "integer", "minimum": 1, "maximum": 10, "step": 4}, "1 5 9"),
        ({"type": "integer", "minimum": 1, "maximum": 10, "multipleOf": 4}, "4 8"),
        ({"type": "integer", "minimum": 0.5, "maximum": 2.5}, "1 2"),
        ({"type": "number", "minimum": 0, "maximum": 0.3, "step": 0.1}, "0.0 0.1 0.2 0.3"),
        (
            {"type": "number", "minimum": -0.5, "maximum": 0.3, "step": 0.25},
            "-0.50 -0.25 0.00 0.25",
        ),
        ({"type": "number", "minimum": -0.0, "maximum": 0.5, "step": 0.5}, "0.0 0.5"),
        ({"type": "number", "minimum": -0.3, "maximum": 0.6, "multipleOf": 0.5}, "0.0 0.5"),
    ],
)
def test_allowed_values(spec, expected):
    assert texts(**spec) == expected.split()


@given(st.integers(-5000, 5000), st.integers(1, 500), st.integers(0, 50), st.integers(0, 4))
def test_grids_are_exact_decimals_of_one_width(start, stride, count, places):
    first, step = Decimal(start).scaleb(-places), Decimal(stride).scaleb(-places)
    grid = texts(
        type="number", minimum=float(first), maximum=float(first + count * step), step=float(step)
    )
    assert list(map(Decimal, grid)) == [first + n * step for n in range(count + 1)]
    assert len({len(text.partition(".")[2]) for text in grid}) == 1


def test_json_schema_and_compact_give_the_same_fields():
    stars = {"type": "integer", "minimum": 1, "maximum": 5, "description": "Rating."}
    json_schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Review",
        "type": "object",
        "properties": {"stars": stars | {"x-aggregate": "mean"}, "kind": {"enum": ["a", "b"]}},
        "required": ["stars"],
        "additionalProperties": False,
    }
    compact = {
        "stars": stars | {"aggregate": "mean"},
        "kind": {"type": "enum", "choices": ["a", "b"]},
    }
    assert parse_schema(json_schema) == parse_schema(compact)
    assert parse_schema({"properties": json_schema["properties"]}) == parse_schema(compact)


@pytest.mark.parametrize("names", [["type"], ["properties"], ["type", "properties", "required"]])
def test_compact_fields_may_have_the_names_of_keywords(names):
    fields = parse_schema({name: {"type": "boolean"} for name in names})
    assert [field.name for field in fields] == names


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("boolean", "must be an object"),
        ({"type": "string"}, "has no finite set of answers"),
        ({"type": "text"}, "type: 'text' is none of string, boolean"),
        ({"type": "boolean", "descripton": "x"}, "descripton: unknown key"),
        ({"type": "string", "enum": ["a"], "pattern": "b"}, "pattern is not supported"),
        ({"choices": []}, "has 0 values; it needs 1 to 100,000"),
        ({"choices": list(range(1025))}, "has 1,025 values"),
        ({"choices": [1, "1"]}, "1 and '1' are the same value"),
        ({"choices": [1, 1.0]}, "1 and 1.0 are the same value"),
        ({"choices": ["null", None]}, "are the same value"),
        ({"choices": [[1]]}, "is not a string, finite number"),
        ({"choices": [float("nan")]}, "is not a string, finite number"),
        ({"choices": ["\ud83d"]}, "holds an unpaired surrogate"),
        ({"choices": ["a"], "aggregate": "mean"}, "aggregate mean needs numeric values"),
        ({"type": "integer", "enum": ["a"]}, "'a' is not of type integer"),
        ({"type": "integer", "enum": [1], "minimum": 2}, "none of its choices lies within"),
        ({"type": "integer", "enum": [1], "multipleOf": 2}, "without choices"),
        ({"type": "integer", "minimum": 1}, "needs minimum and maximum"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum 2 is above maximum 1"),
        ({"type": "integer", "minimum": 0, "maximum": 1024}, "1,025 values; the limit is 1,024"),
        ({"type": "integer", "minimum": 0, "maximum": 10**200}, "1e+200 values"),
        ({"type": "integer", "minimum": 0, "maximum": 10**400}, "must be a finite number"),
        ({"type": "integer", "minimum": True, "maximum": 2}, "must be a finite number"),
        ({"type": "integer", "minimum": 0, "maximum": 2, "step": 0.5}, "whole minimum and step"),
        ({"type": "integer", "minimum": 1, "maximum": 2, "multipleOf": 5}, "no multiple of 5"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "needs step"),
        ({"type": "number", "minimum": 0, "maximum": 1, "step": 0}, "above zero"),
        ({"type": "number", "minimum": 0, "maximum": 0, "step": 1e-300}, "more than 15 digits"),
    ],
)
def test_a_bad_field_is_named_with_its_cause(spec, message):
    with pytest.raises(InvalidRequestError, match=f"^schema field 'bad': .*{re.escape(message)}"):
        parse_schema({"good": {"type": "boolean"}, "bad": spec})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({}, "has 0 fields"),
        ({f"f{n}": {"type": "boolean"} for n in range(257)}, "has 257 fields"),
        ({"type": "boolean"}, "a JSON Schema object with properties"),
        (
            {"type": "object", "properties": {}, "not": {"required": ["a"]}},
            "'not' is not supported",
        ),
        ({"type": "object", "properties": {}, "required": ["a"]}, "'a' is required but not in"),
    ],
)
def test_a_bad_schema_is_refused(schema, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse_schema(schema)
