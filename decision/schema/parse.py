"""Reads compact schemas and JSON Schema into a flat list of fields."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from decision.errors import InvalidRequestError, explain, quote
from decision.json_input import as_integer
from decision.limits import MAX_BODY_BYTES, MAX_FIELDS, MAX_NESTING, MAX_VALUES
from decision.schema.field import BOOLEAN_TEXTS, Field
from decision.schema.refs import Resolver, Spec, is_null
from decision.schema.values import Choice, ValueSpec, check_count, check_distinct

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "description"}
_NULL: Spec = {"type": "null"}
_Count = Annotated[NonNegativeInt, BeforeValidator(as_integer)]


class _ListSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)

    type: str
    items: dict[str, Any] = {}
    description: str | None = None
    min_items: _Count = 0
    max_items: _Count = MAX_VALUES
    unique_items: bool = True


def parse_schema(schema: Mapping[str, Any]) -> tuple[Field, ...]:
    reader = _Reader(schema)
    with _blaming(()):
        root = reader.resolver.resolve(schema) if _is_json_schema(schema) else None
        reader.read_members((), schema if root is None else _properties(root), "")
    return tuple(reader.fields)


def find_description(schema: Mapping[str, Any]) -> str:
    """Of the whole schema. Pydantic writes a model's docstring there."""
    description = schema.get("description")
    return description if isinstance(description, str) else ""


def field_error(name: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"schema field {quote(name, 200)}: {problem}")


class _Reader:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.resolver = Resolver(schema)
        self.fields: list[Field] = []
        self._ids: set[str] = set()
        self._num_characters = 0

    def read_members(self, path: tuple[str, ...], specs: Mapping[str, Any], about: str) -> None:
        if not 1 <= len(specs) <= MAX_FIELDS:
            raise ValueError(f"has {len(specs):,} fields; it needs 1 to {MAX_FIELDS}")
        if len(path) >= MAX_NESTING:
            raise ValueError("holds itself, or is nested too deeply, so it is not finite")
        for name, spec in specs.items():
            with _blaming((*path, name)):
                if not name:
                    raise ValueError("the name is empty")
                self._read((*path, name), spec, about)

    def _read(self, path: tuple[str, ...], raw: object, about: str) -> None:
        """`about` describes the objects that hold it."""
        specs, description = self._list_alternatives(raw)
        about = f"{about} {description}".strip()
        first, *others = [spec for spec in specs if not is_null(spec)] or specs
        if _is_object(first) and not others:
            if len(specs) > 1:
                self._add(Field(path, BOOLEAN_TEXTS, about, is_presence=True))
            self.read_members(path, _properties(first), about)
        elif first.get("type") == "array" and not others:
            self._add(self._read_labels(path, _ListSpec.model_validate(first), about))
        else:
            self._add(self._read_values(path, specs, about))

    def _list_alternatives(self, raw: object) -> tuple[list[Spec], str]:
        """Also gives their description. Where there are several, each one's own is its note."""
        whole = self.resolver.resolve(raw)
        specs = [spec for each in self.resolver.alternatives(whole) for spec in _spell_out(each)]
        described = [spec for spec in specs if not is_null(spec)]
        own = described[0].pop("description", None) if len(described) == 1 else None
        if not isinstance(description := whole.get("description") or own or "", str):
            raise ValueError("description: must be a string")
        return specs, description

    def _read_labels(self, path: tuple[str, ...], spec: _ListSpec, about: str) -> Field:
        specs, description = self._list_alternatives(spec.items)
        field = self._read_values(path, specs, about or description)
        counts = range(spec.min_items, min(spec.max_items, len(field.texts)) + 1)
        if not counts:
            raise ValueError("minItems is above maxItems, or above the number of labels")
        if field.aggregate != "mode":
            raise ValueError(f"aggregate {field.aggregate} is not for a list")
        return replace(field, label_counts=counts)

    def _read_values(self, path: tuple[str, ...], specs: list[Spec], about: str) -> Field:
        choices: list[Choice] = []
        parsed, steps = [], []
        for raw in specs:
            if _is_object(raw) or raw.get("type") == "array":
                raise ValueError(
                    "an object or a list cannot be one of several answers: give each its own field"
                )
            parsed.append(spec := ValueSpec.model_validate(raw))
            own, step = spec.expand()
            self.resolver.spend(sum(128 + len(choice.text) for choice in own) // 1024)
            if spec.description and len(own) == 1:
                own = [Choice(own[0].text, spec.description)]
            known = {choice.text for choice in choices}
            choices += [choice for choice in own if choice.text not in known]
            check_count(len(choices))
            steps += [] if spec.type == "null" else [step]
        texts, notes = zip(*choices, strict=True)
        field = Field(
            path,
            texts,
            about,
            steps[0] if len(steps) == 1 else None,
            next((spec.aggregate for spec in parsed if spec.aggregate != "mode"), "mode"),
            notes if any(notes) else (),
            next((spec.question for spec in parsed if spec.question), ""),
        )
        check_distinct(field.values, field.keys)
        if field.aggregate != "mode" and not field.ascending:
            raise ValueError(f"aggregate {field.aggregate} needs numeric values, and no null")
        return field

    def _add(self, field: Field) -> None:
        if len(self.fields) == MAX_FIELDS:
            raise ValueError(f"with it, the schema has more than {MAX_FIELDS} fields")
        own = "".join([field.name, field.description, field.question])
        values = "".join([*field.texts, *field.notes])
        num_variables = len(field.texts) if field.label_counts else 1
        self._num_characters += num_variables * len(own) + len(values)
        if self._num_characters > MAX_BODY_BYTES:
            raise ValueError(f"with it, the schema expands to over {MAX_BODY_BYTES:,} characters")
        (own + values).encode()
        ids = {field.name, *(variable.id for variable in field.variables)}
        if not ids.isdisjoint(self._ids):
            raise ValueError("another field has the same name")
        self._ids |= ids
        self.fields.append(field)


@contextmanager
def _blaming(path: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = str(error)
        if isinstance(error, ValidationError):
            problem = explain(error)
        elif isinstance(error, UnicodeEncodeError):
            problem = "holds an unpaired surrogate, which is not text"
        if path:
            raise field_error(".".join(path), problem) from None
        raise InvalidRequestError(f"schema: {problem}") from None


def _spell_out(spec: Spec) -> list[Spec]:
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


def _is_json_schema(schema: Mapping[str, Any]) -> bool:
    # Compact fields may have these names too, but a spec is an object that holds plain values.
    properties = schema.get("properties")
    return any(isinstance(schema.get(key), str) for key in ("type", "$ref")) or (
        isinstance(properties, dict) and all(isinstance(p, dict) for p in properties.values())
    )


def _is_object(spec: Spec) -> bool:
    return spec.get("type") == "object" or "properties" in spec


def _properties(spec: Spec) -> dict[str, Any]:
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
