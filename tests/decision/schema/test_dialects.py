"""Schemas as other tools write them, each beside the compact schema that says the same."""

import re
import socket

import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel, Field, create_model

from decision.schema.parse import find_description, parse_schema
from treeserve_client.wire.errors import InvalidRequestError

AB, FLAG, NULL = {"type": "string", "enum": ["a", "b"]}, {"type": "boolean"}, {"type": "null"}
NEVER = {"not": {}}


def object_of(**properties):
    return {"type": "object", "properties": properties}


def choices(*values, **keys):
    return {"choices": list(values)} | keys


def steps(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


LABELS = choices("a", "b", multi=True)
SPECS = {
    "zod 3 optional": ({"anyOf": [NEVER, AB]}, AB),
    "zod 3 nullish": ({"anyOf": [{"anyOf": [NEVER, AB]}, NULL]}, choices("a", "b", None)),
    "zod 3 optional items": ({"type": "array", "items": {"anyOf": [NEVER, AB]}}, LABELS),
    "zod 3 optional object": ({"anyOf": [NEVER, object_of(x=FLAG)]}, object_of(x=FLAG)),
    "zod 3 native enum": ({"type": ["string", "number"], "enum": ["a", 1]}, choices("a", 1)),
    "zod 3 messages": (steps(1, 2) | {"errorMessage": {"minimum": "Low."}}, steps(1, 2)),
    "zod 3 intersection": (
        {"allOf": [object_of(x=FLAG) | {"required": ["x"]}, object_of(y=AB) | {"required": ["y"]}]},
        object_of(x=FLAG, y=AB),
    ),
    "zod 4 null for OpenAPI": (
        {"anyOf": [AB, {"type": "string", "nullable": True, "enum": [None]}]},
        choices("a", "b", None),
    ),
    "zod never": (object_of(x=FLAG, y=NEVER, z=False), object_of(x=FLAG)),
    "TypeBox undefined": ({"anyOf": [FLAG, {"type": "undefined"}, False]}, FLAG),
    "TypeBox intersection": (
        {"type": "object", "unevaluatedProperties": False, "allOf": [object_of(x=FLAG)]},
        object_of(x=FLAG),
    ),
    "OpenAPI format": (steps(1, 3) | {"format": "int32", "example": 2, "xml": {}}, steps(1, 3)),
    "OpenAPI 3.0 null": (
        {"type": "string", "nullable": True, "enum": ["a", None]},
        choices("a", None),
    ),
    "OpenAPI 3.0 bounds": (
        steps(0, 3) | {"exclusiveMinimum": True, "exclusiveMaximum": False},
        steps(1, 3),
    ),
    "OpenAPI inheritance": (
        {"allOf": [object_of(x={"type": "string"}, y=FLAG), object_of(x=AB)]},
        object_of(x=AB, y=FLAG),
    ),
    "Gemini enum": ({"type": "STRING", "format": "enum", "enum": ["a", "b"]}, AB),
    "Gemini numbers": ({"type": "INTEGER", "format": "enum", "enum": ["1", "20"]}, choices(1, 20)),
    "Gemini counts": ({"type": "ARRAY", "items": AB, "maxItems": "1"}, LABELS | {"maxItems": 1}),
    "Gemini order": (
        object_of(x=FLAG, y=AB, z=FLAG) | {"propertyOrdering": ["z", "x"]},
        object_of(z=FLAG, x=FLAG, y=AB),
    ),
    "Gemini SDK": (
        {"any_of": [{"type": "ARRAY", "items": AB, "min_items": 1}], "enum": None, "ref": None},
        LABELS | {"minItems": 1},
    ),
    "Go struct": (AB | {"properties": {}, "items": {}, "required": None}, AB),
    "Go floats": ({"type": "integer", "enum": [1.0, 2.0]}, choices(1, 2)),
    "Jackson": (AB | {"id": "urn:jsonschema:Kind", "required": True, "javaType": "Kind"}, AB),
    "enum beside items": (
        {"type": "array", "items": {"type": "string"}, "enum": ["a", "b"]},
        LABELS,
    ),
    "enum beside and in items": ({"type": "array", "items": AB, "enum": ["a", "b"]}, LABELS),
    "items without a type": ({"items": {"type": "string"}, "enum": ["a", "b"]}, LABELS),
    "two finite types": (
        steps(1, 2) | {"type": ["boolean", "integer"]},
        choices(True, False, 1, 2),
    ),
    "one type in a list": ({"type": ["boolean"]}, FLAG),
    "lengths": ({"enum": ["a", "bb", "ccc"], "minLength": 2, "maxLength": 2}, choices("bb")),
    "bounds": ({"enum": [0, 1, 2, "a"], "minimum": 1, "exclusiveMaximum": 2}, choices(1, "a")),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("written", "plain"), SPECS.values(), ids=SPECS)
def test_a_field_is_read_as_its_writer_means(written, plain, version):
    assert parse_schema(object_of(f=written), version) == parse_schema({"f": plain}, version)


REFERENCES = {
    "zod 3": object_of(a={"anyOf": [AB, NEVER]}, b={"$ref": "#/properties/a/anyOf/0"}),
    "zod 3 named": {
        "$ref": "#/definitions/T",
        "definitions": {"T": object_of(a=AB, b={"$ref": "#/definitions/T/properties/a"})},
    },
    "escapes": object_of(a={"$ref": "#/$defs/x~1%3Cy%3E"}, b={"$ref": "#/$defs/x%2F<y>"})
    | {"$defs": {"x/<y>": AB}},
    "OpenAPI": object_of(a=AB, b={"$ref": "#/components/schemas/K"})
    | {"components": {"schemas": {"K": AB}}},
    "Gemini": object_of(a=AB, b={"ref": "#/defs/K"}) | {"defs": {"K": AB}},
    "TypeBox": object_of(a=AB | {"$id": "K"}, b={"$ref": "K"}) | {"$id": "T"},
    "TypeBox module": {
        "$ref": "T",
        "$defs": {"K": AB | {"$id": "K"}, "T": object_of(a=AB, b={"$ref": "K"}) | {"$id": "T"}},
    },
    "Jackson": object_of(a=AB | {"id": "urn:K"}, b={"type": "string", "$ref": "urn:K"})
    | {"id": "urn:T"},
    "own address": object_of(a=AB, b={"$ref": "https://example.com/t#/properties/a"})
    | {"$id": "https://example.com/t"},
    "anchor": object_of(a=AB | {"$anchor": "k"}, b={"$ref": "#k"}),
    "draft 7 anchor": object_of(a=AB | {"$id": "#k"}, b={"$ref": "#k"}) | {"$id": "a/t.json"},
    "pointer beside an id": object_of(a=AB, b={"$id": "B", "$ref": "#/properties/a"}),
    "intersection at the top": {"allOf": [object_of(a=AB), object_of(b=AB)]},
    "nullable at the top": object_of(a=AB, b=AB) | {"type": ["object", "null"]},
}


@pytest.mark.parametrize("schema", REFERENCES.values(), ids=REFERENCES)
def test_references_and_roots_are_followed(schema):
    assert parse_schema(schema) == parse_schema({"a": AB, "b": AB})


@pytest.mark.parametrize(
    "reference",
    [
        *("#/properties/a/enum/2", "#/properties/a/enum/x", "#/properties/n/const/0", "#lost"),
        *("K", "http://127.0.0.1:1/k.json", "file:///k.json", "http://[", "1/a", 1),
    ],
)
def test_a_reference_to_anything_else_is_refused_and_never_fetched(reference, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    junk = {"$schema": "http://json-schema.org/draft-07/schema#", "$id": 1, "properties": 1}
    schema = object_of(a=AB, n={"const": 1}, b={"$ref": reference}) | {"$defs": {"junk": junk}}
    with pytest.raises(InvalidRequestError, match=r"'b': \$ref .* (points to nothing|must point)"):
        parse_schema(schema)


class Review(BaseModel):
    """Rate it."""

    is_good: bool


REVIEW = Review.model_json_schema()
BARE = object_of(is_good=FLAG)
NAMED = {"name": "review", "description": "Rate it."}
WRAPPED = {
    "OpenAI json_schema": {"name": "review", "strict": True, "schema": REVIEW},
    "OpenAI response_format": {"type": "json_schema", "json_schema": NAMED | {"schema": BARE}},
    "OpenAI without a name": {"type": "json_schema", "json_schema": {"schema": REVIEW}},
    "OpenAI text format": NAMED | {"type": "json_schema", "strict": None, "schema": BARE},
    "OpenAI tool": pydantic_function_tool(Review),
    "OpenAI flat tool": NAMED | {"type": "function", "parameters": BARE},
    "Anthropic tool": NAMED | {"input_schema": BARE, "cache_control": {"type": "ephemeral"}},
    "Anthropic format": {"type": "json_schema", "schema": REVIEW},
    "Gemini function": NAMED | {"parameters": None, "parametersJsonSchema": BARE},
    "MCP tool": NAMED | {"title": "Review", "inputSchema": BARE},
    "compact inside": NAMED | {"schema": {"is_good": FLAG}},
}


@pytest.mark.parametrize("schema", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapper_gives_its_schema_and_its_description(schema):
    assert parse_schema(schema) == parse_schema(REVIEW)
    assert find_description(schema) == "Rate it."


@pytest.mark.anyio
async def test_a_wrapper_is_answered_as_its_schema_is(decide):
    inner = REFERENCES["zod 3"] | {"description": "Own."}
    wrapped = await decide(NAMED | {"schema": inner})
    plain = await decide(inner | {"description": "Rate it.\n\nOwn."})
    assert wrapped["results"] == plain["results"] != (await decide(inner))["results"]


@pytest.mark.parametrize(
    "names",
    [
        *(["schema"], ["id"], ["name", "schema"], ["name", "strict", "schema"], ["format", "ref"]),
        *(["type", "json_schema"], ["type", "function"], ["name", "description", "parameters"]),
    ],
)
def test_compact_fields_may_have_the_names_of_a_wrappers_keys(names):
    for spec, suffix in ((FLAG, ""), (object_of(x=FLAG), ".x")):
        members = dict.fromkeys(names, spec)
        for schema in (members, object_of(**members), NAMED | {"schema": members}):
            assert [field.name for field in parse_schema(schema)] == [n + suffix for n in names]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"f": AB | {"not": {"const": "a"}}}, "not: unknown key"),
        ({"f": AB | {"if": {}, "then": {}}}, "if: unknown key"),
        ({"f": {"type": "array", "items": AB, "contains": AB}}, "contains: unknown key"),
        ({"f": {"type": "array", "items": AB, "enum": ["a"]}}, "'enum' is given twice"),
        ({"f": {"type": "array", "items": AB, "minItems": 1, "min_items": 2}}, "min_items: unk"),
        ({"f": {"type": ["string", "number"], "enum": [True]}}, "not of type string or number"),
        ({"f": {"type": "integer", "enum": ["1.5"]}}, "'1.5' is not of type integer"),
        ({"f": {"type": [["string"]]}}, "type: must be the name of a type"),
        ({"f": {"allOf": [{"const": 1}, {"const": True}]}}, "'const' is given twice"),
        ({"f": {"allOf": [FLAG, AB]}}, "'type' is given twice"),
        ({"f": FLAG | {"maxLength": 1}}, "are for strings"),
        ({"f": {"type": "string", "chioces": ["a"]}}, "chioces: unknown key"),
        ({"f": {"anyOf": [NEVER]}}, "'f': allows no value"),
        (object_of(f=NEVER) | {"required": ["f"]}, "'f': allows no value"),
        (BARE | {"maxProperties": 0}, "'maxProperties' is not supported"),
        (BARE | {"id": FLAG}, "'id' is not supported"),
        (BARE | {"propertyOrdering": "is_good"}, "propertyOrdering must be a list of names"),
        (NAMED | {"schema": BARE, "required": []}, "'required' beside schema is not supported"),
        (NAMED | {"schema": BARE, "description": "\ud83d"}, "unpaired surrogate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(schema, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        parse_schema(schema)


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "string", "format": "date", "pattern": "^2"},
        {"type": ["string", "null"], "minLength": 1},
        {"type": "array", "items": {"type": "STRING", "maxLength": "9"}},
        {"type": ["string", "boolean"]},
        {"max_length": 80},
    ],
)
def test_free_text_is_called_that(spec):
    with pytest.raises(InvalidRequestError, match="'reason': free text cannot be scored"):
        parse_schema({"reason": spec})


@pytest.mark.parametrize("annotation", [str, str | None])
def test_free_text_of_a_limited_length_is_still_free(annotation):
    model = create_model("Model", reason=(annotation, Field(max_length=80)))
    with pytest.raises(InvalidRequestError, match="'reason': free text cannot be scored"):
        parse_schema(model.model_json_schema())


UNSET = dict.fromkeys(
    [
        *("type", "description", "question", "nullable", "multi", "depends_on", "aggregate"),
        *("choices", "enum", "minimum", "maximum", "step", "multipleOf", "pattern", "items"),
        *("minItems", "maxItems", "properties", "required", "anyOf", "allOf", "$ref"),
    ]
)


@pytest.mark.parametrize(
    "spec",
    [
        {"type": "boolean"},
        {"choices": ["a", "b"], "multi": True},
        {"type": "integer", "minimum": 1, "maximum": 3},
        {"type": "array", "items": AB},
        {"anyOf": [AB, {"type": "null"}]},
        {"type": "object", "properties": {"inner": AB}},
        {"depends_on": "parent", "choices": {"a": ["x", "y"]}},
    ],
)
def test_a_key_that_is_null_is_not_set(spec):
    plain = parse_schema({"parent": AB, "f": spec})
    written = {"parent": UNSET | AB, "f": UNSET | spec}
    assert parse_schema(written) == parse_schema(UNSET | {"properties": written}) == plain
