"""A `Literal` of Enum members asks for their values, yet pydantic takes only the members back."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

_CoreSchema: TypeAlias = Mapping[str, Any]
_Definitions: TypeAlias = Mapping[str, _CoreSchema]

_WRAPPED_KEYS = ("schema", "json_schema", "lax_schema")


class _MismatchError(Exception):
    """The value is of another of a union's choices."""


def restore_members(schema: _CoreSchema, value: Any) -> Any:
    """A JSON value, with a member wherever pydantic's core `schema` has one in a `Literal`."""
    definitions = {own["ref"]: own for own in schema.get("definitions", [])}
    try:
        return _restore(schema, value, definitions)
    except _MismatchError:
        return value  # for pydantic to explain


def _restore(schema: _CoreSchema, value: Any, definitions: _Definitions) -> Any:
    match schema["type"], value:
        case "nullable", None:
            return None
        case "literal", _:
            return _find_literal(schema["expected"], value)
        case "definition-ref", _:
            return _restore(definitions[schema["schema_ref"]], value, definitions)
        case "union" | "tagged-union", _:
            return _restore_choice(schema["choices"], value, definitions)
        case "list" | "set" | "frozenset" | "tuple", list() if items := schema.get("items_schema"):
            item = items[0] if isinstance(items, list) else items
            return [_restore(item, own, definitions) for own in value]
        case "model-fields" | "typed-dict" | "dataclass-args", dict():
            fields = dict(_list_fields(schema["fields"]))
            return {
                key: _restore(fields[key], own, definitions) if key in fields else own
                for key, own in value.items()
            }
    wrapped = next((schema[key] for key in _WRAPPED_KEYS if key in schema), None)
    return _restore(wrapped, value, definitions) if wrapped else value


def _find_literal(expected: list[Any], value: Any) -> Any:
    for own in expected:
        if to_jsonable_python(own) == value:
            return own if isinstance(own, Enum) else value
    raise _MismatchError


def _restore_choice(choices: Any, value: Any, definitions: _Definitions) -> Any:
    fitting = []
    for choice in choices.values() if isinstance(choices, dict) else choices:
        schema = choice[0] if isinstance(choice, tuple) else choice  # it may have a label
        with suppress(_MismatchError):
            fitting.append(_restore(schema, value, definitions))
    if not fitting:
        raise _MismatchError
    # A choice without a `Literal` fits any value.
    return next((own for own in fitting if own != value), fitting[0])


def _list_fields(fields: Any) -> Iterator[tuple[str, _CoreSchema]]:
    """By the key that each has in the JSON Schema."""
    named = fields.items() if isinstance(fields, dict) else ((own["name"], own) for own in fields)
    for name, field in named:
        alias = field.get("validation_alias", name)
        paths = [[alias]] if isinstance(alias, str) else alias
        yield next((p[0] for p in paths if isinstance(p, list) and len(p) == 1), name), field
