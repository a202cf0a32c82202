"""Tells the kinds of spec apart, and expands their shorthands. Failures are `ValueError`."""

from collections.abc import Mapping
from typing import Any

from decision.schema.refs import Spec
from treewire.errors import quote

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "description"}
_OBJECT_KEYWORDS |= {"discriminator"}
_NULL: Spec = {"type": "null"}


def spell_out(spec: Spec) -> list[Spec]:
    """`nullable`, `multi` and a type that may be null, as the alternatives that they stand for."""
    is_nullable, is_multi = spec.pop("nullable", False), spec.pop("multi", False)
    if not (isinstance(is_nullable, bool) and isinstance(is_multi, bool)):
        raise ValueError("nullable and multi must be true or false")
    kinds = spec.get("type")
    if isinstance(kinds, list) and len(others := [kind for kind in kinds if kind != "null"]) == 1:
        spec["type"] = others[0]
        listed = spec.get("enum")
        if "null" in kinds and isinstance(listed, list) and None in listed:
            spec["enum"], is_nullable = [value for value in listed if value is not None], True
        elif "null" in kinds and spec.keys().isdisjoint({"enum", "const"}):
            is_nullable = True
    if is_multi:
        outer = {k: spec.pop(k) for k in ("description", "minItems", "maxItems") if k in spec}
        spec = {"type": "array", "items": spec} | outer
    return [spec, _NULL.copy()] if is_nullable else [spec]


def is_json_schema(schema: Mapping[str, Any]) -> bool:
    # Compact fields may have these names too, but a spec is an object that holds plain values.
    properties = schema.get("properties")
    return (
        any(isinstance(schema.get(key), str) for key in ("type", "$ref"))
        or any(isinstance(schema.get(key), list) for key in ("oneOf", "anyOf"))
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
    required = spec.get("required", [])
    if not isinstance(required, list):
        raise ValueError("required must be a list of names")
    for name in required:
        if not isinstance(name, str) or name not in properties:
            raise ValueError(f"{quote(name)} is required but not in properties")
    return properties
