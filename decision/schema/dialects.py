"""Other writers' spellings of JSON Schema, turned into one. Failures are `ValueError`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from pydantic.alias_generators import to_snake

from treeserve_client.wire.errors import quote

Spec: TypeAlias = dict[str, Any]

# These constrain nothing. Any other keyword that is not understood is refused, never ignored.
_ANNOTATIONS = {
    *("title", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"),
    *("$schema", "$id", "$anchor", "$defs", "definitions", "contentEncoding", "contentMediaType"),
    *("example", "externalDocs", "xml", "components", "defs"),  # OpenAPI and Gemini
    *("markdownDescription", "errorMessage", "enumNames", "propertyOrder"),  # editors and forms
    *("javaType", "existingJavaType", "javaEnumNames"),
}
# With a value of another type, it is more likely a field in the wrong place.
_TYPED_ANNOTATIONS = {"id": str, "format": str, "required": bool}
_EXTENSIONS = {"x-aggregate", "x-nullable"}
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")
# As Gemini's SDK writes them.
_RENAMED = {to_snake(key): key for key in (*_COUNTS, "anyOf", "propertyOrdering")}
_RENAMED |= {"additional_properties": "additionalProperties", "ref": "$ref"}
_SCALARS = ("string", "number", "integer", "boolean", "null")
_MAX_TYPES = 8

# Where response formats and tools keep their schema: OpenAI's, Anthropic's, Gemini's and MCP's.
_OUTER_HOLDERS = {"json_schema", "function"}
_HOLDERS = _OUTER_HOLDERS | {"schema", "parameters", "input_schema", "inputSchema"}
_HOLDERS |= {"parametersJsonSchema", "parameters_json_schema"}
_WRAPPER_KEYS = {"type", "name", "title", "description", "strict", "cache_control"}


def unwrap(schema: Mapping[str, Any], *, is_held: bool = False) -> tuple[Mapping[str, Any], str]:
    """The schema inside a response format or a tool, and all descriptions on the way to it."""
    own = description if isinstance(description := schema.get("description"), str) else ""
    holder = next((k for k in schema if k in _HOLDERS and isinstance(schema[k], Mapping)), None)
    # Compact fields may have these names too, but each of those is an object.
    is_labelled = any(isinstance(schema.get(key), str | bool) for key in ("type", "name", "strict"))
    if holder is None or "properties" in schema or not (is_labelled or is_held):
        return schema, own
    given = {key for key, value in schema.items() if value is not None}
    if unknown := given - _WRAPPER_KEYS - {holder}:
        raise ValueError(f"the key {quote(min(unknown))} beside {holder} is not supported")
    own.encode()
    inner, inners = unwrap(schema[holder], is_held=holder in _OUTER_HOLDERS)
    return inner, "\n\n".join(dict.fromkeys(filter(None, [own, inners])))


def translate(raw: Mapping[str, Any]) -> Spec:
    """One spec, but not those inside it, without annotations."""
    spec = {key: value for key, value in raw.items() if not _says_nothing(key, value)}
    if "enum" in raw and isinstance(spec.get("type"), list):
        spec["enum"] = raw["enum"]  # in prompt version 1, even an unset one keeps null out
    for key, standard in _RENAMED.items():
        if key in spec and standard not in spec:
            spec[standard] = spec.pop(key)
    if "type" in spec:
        spec["type"] = _translate_type(spec["type"])
    for key in _COUNTS:  # Gemini's REST form quotes them
        if isinstance(count := spec.get(key), str) and len(count) < 20 and count.isdecimal():
            spec[key] = int(count)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        # In OpenAPI 3.0 and draft 4, it is a flag on the other key.
        if isinstance(spec.get(flag), bool) and spec.pop(flag) and bound in spec:
            spec[flag] = spec.pop(bound)
    _drop_other_types_keys(spec)
    return spec


def list_types(spec: Spec) -> list[Any]:
    kinds = spec.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]


def allows_nothing(spec: object) -> bool:
    """How zod and TypeBox write `never`, and the `undefined` of an optional value."""
    if not isinstance(spec, Mapping):
        return spec is False
    return spec.get("not") in ({}, True) or spec.get("type") == "undefined"


def _says_nothing(key: str, value: object) -> bool:
    return (
        key in _ANNOTATIONS
        or type(value) is _TYPED_ANNOTATIONS.get(key)
        or (str(key).startswith("x-") and key not in _EXTENSIONS)
        # Serialisers write null for what is unset.
        or (value is None and key not in ("const", "description"))
    )


def _translate_type(kind: object) -> object:
    """Gemini's are in capitals."""
    if isinstance(kind, list):
        if len(kind) > _MAX_TYPES or not all(isinstance(one, str) for one in kind):
            raise ValueError("type: must be the name of a type, or a list of such names")
        return list(map(_translate_type, kind))
    return kind.lower() if isinstance(kind, str) and len(kind) < 20 else kind


def _drop_other_types_keys(spec: Spec) -> None:
    """Go's generators have one struct for all types, and write some of its keys for each."""
    kinds = list_types(spec)
    if kinds and "object" not in kinds:
        spec.pop("required", None)
        spec.pop("additionalProperties", None)
        if spec.get("properties") == {}:
            del spec["properties"]
    if kinds and all(kind in _SCALARS for kind in kinds):
        spec.pop("items", None)
