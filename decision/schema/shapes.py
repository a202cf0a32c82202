"""Tells the kinds of spec apart, and expands their shorthands. Failures are `ValueError`."""

from collections.abc import Mapping
from typing import Any

from decision.schema.dialects import Spec, allows_nothing, list_types
from treeserve_client.wire.errors import quote

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "description"}
_OBJECT_KEYWORDS |= {"discriminator", "unevaluatedProperties", "propertyOrdering"}
_NULL: Spec = {"type": "null"}


def spell_out(spec: Spec, *, implies_null: bool = False) -> list[Spec]:
    """`nullable`, `multi` and a type that may be null, as the alternatives that they stand for.

    With `implies_null`, null is also offered where the writer meant it and the standard does not.
    """
    is_nullable, is_multi = spec.pop("nullable", False), spec.pop("multi", False)
    if not (isinstance(is_nullable, bool) and isinstance(is_multi, bool)):
        raise ValueError("nullable and multi must be true or false")
    is_meant, kinds = spec.pop("x-nullable", False) is True, list_types(spec)
    if others := [kind for kind in kinds if kind != "null"]:
        spec["type"] = others if others[1:] else others[0]
    if others and "null" in kinds:
        listed, is_meant = spec.get("enum"), True
        if isinstance(listed, list) and None in listed and listed != [None]:
            spec["enum"], is_nullable = [value for value in listed if value is not None], True
        elif spec.keys().isdisjoint({"enum", "const"}):
            is_nullable = True
    if spec.get("enum") is None:
        spec.pop("enum", None)
    is_nullable |= implies_null and is_meant and _has_room_for_null(spec)
    if is_multi:
        outer = {k: spec.pop(k) for k in ("description", "minItems", "maxItems") if k in spec}
        spec = {"type": "array", "items": spec} | outer
    elif spec.get("type", "array" if "items" in spec else None) == "array":
        # Values beside `items` are meant for each item, and not for the list.
        if listed := {k: spec.pop(k) for k in ("enum", "choices") if k in spec}:
            spec["items"] = {"allOf": [spec.get("items", {})]} | listed
        spec["type"] = "array"
    return [spec, _NULL.copy()] if is_nullable else [spec]


def _has_room_for_null(spec: Spec) -> bool:
    """A schema that works without an implied null must work with it, and have the same fields."""
    listed = spec.get("enum", spec.get("choices", [spec.get("const")]))
    return not (
        is_object(spec)
        or spec.get("aggregate", spec.get("x-aggregate", "mode")) != "mode"
        or (isinstance(listed, list | dict) and "null" in listed)
    )


def is_json_schema(schema: Mapping[str, Any]) -> bool:
    # Compact fields may have these names too, but a spec is an object that holds plain values.
    properties = schema.get("properties")
    return (
        any(isinstance(schema.get(key), str) for key in ("type", "$ref"))
        or any(isinstance(schema.get(key), list) for key in ("type", "oneOf", "anyOf", "allOf"))
        or (isinstance(properties, dict) and all(isinstance(p, dict) for p in properties.values()))
    )


def is_object(spec: Spec) -> bool:
    return spec.get("type") == "object" or "properties" in spec


def get_properties(spec: Spec) -> dict[str, Any]:
    properties = spec.get("properties")
    if spec.get("type", "object") != "object" or not isinstance(properties, dict):
        raise ValueError('must be {name: {"type": ...}}, or a JSON Schema object with properties')
    if unknown := spec.keys() - _OBJECT_KEYWORDS:
        raise ValueError(f"the keyword {quote(min(unknown))} is not supported")
    str(spec.get("description")).encode()
    required = _get_names(spec, "required")
    if missing := [name for name in required if name not in properties]:
        raise ValueError(f"{quote(missing[0])} is required but not in properties")
    order = [name for name in _get_names(spec, "propertyOrdering") if name in properties]
    members = dict.fromkeys(order) | properties
    return {
        name: own for name, own in members.items() if name in required or not allows_nothing(own)
    }


def _get_names(spec: Spec, key: str) -> dict[str, None]:
    names = spec.get(key, [])
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key} must be a list of names")
    return dict.fromkeys(names)
