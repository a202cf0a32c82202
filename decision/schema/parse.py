"""Reads compact schemas and JSON Schema into a flat list of fields."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from decision.schema.dependence import find_tag, merge_cases, order_by_parent
from decision.schema.dialects import Spec, unwrap
from decision.schema.field import BOOLEAN_TEXTS, Combine, Condition, Field
from decision.schema.pointers import (
    VERSIONS_WITHOUT_POINTERS,
    check_size,
    choose_shortlists,
    is_pointer,
    read_pointer,
)
from decision.schema.refs import Resolver, is_null
from decision.schema.shapes import get_properties, is_json_schema, is_object, spell_out
from decision.schema.values import Choice, ValueSpec, check_count, check_distinct
from tokentree.threads import with_checkpoints
from treeserve_client.wire.errors import InvalidRequestError, explain, quote
from treeserve_client.wire.json_input import as_integer
from treeserve_client.wire.limits import (
    MAX_BODY_BYTES,
    MAX_FIELDS,
    MAX_NESTING,
    MAX_QUESTIONS,
    MAX_VALUES,
)
from treeserve_client.wire.profile import PromptVersion
from treeserve_client.wire.request import Task

_Count = Annotated[NonNegativeInt, BeforeValidator(as_integer)]


class _ListSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)

    type: str
    items: dict[str, Any] = {}
    description: str | None = None
    min_items: _Count = 0
    max_items: _Count = MAX_VALUES
    unique_items: bool = True
    combine: Combine | None = None


class _Place(NamedTuple):
    """Where in the schema a spec stands."""

    path: tuple[str, ...] = ()
    about: str = ""
    """The descriptions of the objects that hold it."""
    conditions: tuple[Condition, ...] = ()
    is_in_union: bool = False

    def enter(self, name: str) -> "_Place":
        return self._replace(path=(*self.path, name))

    def given(self, parent: Field, text: str) -> "_Place":
        return self._replace(conditions=(*parent.conditions, Condition(parent.name, text)))

    def make_field(self, texts: tuple[str, ...], **details: Any) -> Field:
        details |= {"conditions": self.conditions, "is_omissible": self.is_in_union}
        return Field(self.path, texts, self.about, **details)


def read_fields(task: Task) -> tuple[Field, ...]:
    """Under its prompt version, or else its profile's."""
    return parse_schema(task.schema_, task.inherit_from_profile().prompt_version)


def parse_schema(
    schema: Mapping[str, Any], prompt_version: PromptVersion | None = None
) -> tuple[Field, ...]:
    """By default, as the newest prompt version reads it. Version 1 offers no implied null."""
    fields = []
    with _blaming(()):
        schema, _ = unwrap(schema)
        reader = _Reader(schema, implies_null=prompt_version != 1)
        reader.read_root(schema)
    for cases in with_checkpoints(reader.cases.values()):
        with _blaming(cases[0].path):
            fields.append(merge_cases(cases, reader.sizes))
    fields = choose_shortlists(fields, is_automatic=prompt_version not in VERSIONS_WITHOUT_POINTERS)
    for field in fields:
        with _blaming(field.path):
            check_size(field)
    return tuple(fields)


def find_description(schema: Mapping[str, Any]) -> str:
    """Of the whole schema. Pydantic writes a model's docstring there."""
    return unwrap(schema)[1]


def field_error(name: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"schema field {quote(name, 200)}: {problem}")


class _Reader:
    def __init__(self, schema: Mapping[str, Any], implies_null: bool) -> None:
        self.resolver, self._implies_null = Resolver(schema), implies_null
        self.cases: dict[str, list[Field]] = {}
        """By the name of their field."""
        self.sizes: dict[tuple[str, tuple[Condition, ...]], int] = {}
        """How many values each case has, by its name and conditions."""
        self._owners: dict[str, tuple[str, ...]] = {}
        self._num_characters = self._num_questions = 0

    def read_root(self, schema: Mapping[str, Any]) -> None:
        if not is_json_schema(schema):
            self._read_members(_Place(), schema)
            return
        # A decision is never null, though .NET's and Go's generators say that any object may be.
        specs = self._spell_out(schema)
        first, *others = variants = [spec for spec in specs if not is_null(spec)] or specs
        if others:
            self._read_union(_Place(), variants)
        else:
            self._read_members(_Place(), get_properties(first))

    def _read_members(self, place: _Place, specs: Mapping[str, Any]) -> None:
        if not 1 <= len(specs) <= MAX_FIELDS:
            raise ValueError(f"has {len(specs):,} fields; it needs 1 to {MAX_FIELDS}")
        if len(place.path) >= MAX_NESTING:
            raise ValueError("holds itself, or is nested too deeply, so it is not finite")
        for name in order_by_parent(specs):
            with _blaming((*place.path, name)):
                if not name:
                    raise ValueError("the name is empty")
                spec = specs[name]
                if isinstance(spec, Mapping) and spec.get("depends_on") is not None:
                    self._read_dependent(place, name, dict(spec))
                else:
                    self._read(place.enter(name), spec)

    def _read(self, place: _Place, raw: object) -> None:
        specs, description = self._list_alternatives(raw, self._implies_null)
        place = place._replace(about=f"{place.about} {description}".strip())
        first, *others = stated = [spec for spec in specs if not is_null(spec)] or specs
        if all(map(is_object, stated)):
            if len(specs) > len(stated):
                self._add(place.make_field(BOOLEAN_TEXTS, is_presence=True))
            if others:
                self._read_union(place, stated)
            else:
                self._read_members(place, get_properties(first))
        elif first.get("type") == "array" and not others:
            self._add(self._read_labels(place, _ListSpec.model_validate(first)))
        elif is_pointer(first) and not others:
            self._add(read_pointer(place.make_field(()), first, len(specs) > 1, is_list=False))
        else:
            self._add(self._read_values(place, specs))

    def _read_dependent(self, holder: _Place, name: str, spec: Spec) -> None:
        parent_name, by_key = spec.pop("depends_on"), spec.pop("choices", None)
        parents = [
            case
            for case in self.cases.get(".".join([*holder.path, str(parent_name)]), [])
            if case.conditions[: len(holder.conditions)] == holder.conditions
        ]
        if not parents or any(parent.label_counts or parent.is_presence for parent in parents):
            raise ValueError(
                f"depends_on: {quote(parent_name)} must name another field beside it, which has one"
                " value at a time and does not depend on this one"
            )
        if not (isinstance(by_key, dict) and by_key):
            raise ValueError(f"choices must map values of {quote(parent_name)} to their choices")
        if unknown := by_key.keys() - {key for parent in parents for key in parent.keys}:
            raise ValueError(f"choices: {quote(min(unknown))} is no value of {quote(parent_name)}")
        for parent in parents:
            for key, text in zip(parent.keys, parent.texts, strict=True):
                if key in by_key:
                    place = holder.enter(name).given(parent, text)
                    self._read(place, spec | {"choices": by_key[key]})

    def _read_union(self, place: _Place, variants: list[Spec]) -> None:
        """The tag is a field, and each variant's other members depend on it."""
        name, groups = find_tag(variants, self._read_tag)
        choices = [Choice(text, _describe_group(group)) for text, group in groups.items()]
        self._add(tag := _make_field(place.enter(name), choices))
        for text, group in groups.items():
            inner = place.given(tag, text)._replace(is_in_union=True)
            if len(group) > 1:
                self._read_union(inner, group)
            elif members := get_properties(group[0]):
                self._read_members(inner, members)

    def _read_tag(self, raw: object) -> list[str]:
        """The texts of its values, if a member lists them."""
        spec = self.resolver.resolve(raw)
        if spec.keys().isdisjoint({"const", "enum"}):
            return []
        return list(self._read_values(_Place(), spell_out(spec)).texts)

    def _list_alternatives(self, raw: object, implies_null: bool = False) -> tuple[list[Spec], str]:
        """Also gives their description. Where there are several, each one's own is its note."""
        whole = self.resolver.resolve(raw)
        specs = self._spell_out(whole, implies_null)
        described = [spec for spec in specs if not is_null(spec)]
        own = described[0].pop("description", None) if len(described) == 1 else None
        if not isinstance(description := whole.get("description") or own or "", str):
            raise ValueError("description: must be a string")
        return specs, description

    def _spell_out(self, raw: object, implies_null: bool = False) -> list[Spec]:
        if not (options := list(self.resolver.alternatives(raw))):
            raise ValueError('allows no value, as {"not": {}} forbids all')
        return [spec for each in options for spec in spell_out(each, implies_null=implies_null)]

    def _read_labels(self, place: _Place, spec: _ListSpec) -> Field:
        specs, description = self._list_alternatives(spec.items)
        place = place._replace(about=place.about or description)
        if is_pointer(specs[0]):
            if spec.model_fields_set & {"min_items", "max_items", "combine"}:
                raise ValueError("a list of spans takes no minItems, maxItems or combine")
            return read_pointer(place.make_field(()), specs[0], is_nullable=False, is_list=True)
        field = self._read_values(place, specs)
        counts = range(spec.min_items, min(spec.max_items, len(field.texts)) + 1)
        if not counts:
            raise ValueError("minItems is above maxItems, or above the number of labels")
        if field.aggregate != "mode":
            raise ValueError(f"aggregate {field.aggregate} is not for a list")
        return replace(field, label_counts=counts, combine=spec.combine or field.combine)

    def _read_values(self, place: _Place, specs: list[Spec]) -> Field:
        choices: list[Choice] = []
        parsed, steps = [], []
        for raw in specs:
            if is_object(raw) or raw.get("type") == "array" or is_pointer(raw):
                raise ValueError(
                    "an object, a list, a span or choices_from cannot be one of several answers:"
                    " give each its own field"
                )
            parsed.append(spec := ValueSpec.model_validate(raw))
            own, step = spec.expand()
            self.resolver.spend(sum(128 + len(choice.text) for choice in own) // 1024)
            if spec.description and len(own) == 1:
                own = [Choice(own[0].text, spec.description)]
            known = {choice.text for choice in choices}
            choices += [choice for choice in own if choice.text not in known]
            check_count(len(choices))
            steps += [] if is_null(raw) else [step]
        field = _make_field(
            place,
            choices,
            step=steps[0] if len(steps) == 1 else None,
            aggregate=next((spec.aggregate for spec in parsed if spec.aggregate != "mode"), "mode"),
            question=next((spec.question for spec in parsed if spec.question), ""),
            combine=next((spec.combine for spec in parsed if spec.combine), None),
            shortlist=next((spec.shortlist for spec in parsed if spec.shortlist is not None), None),
        )
        if field.aggregate != "mode" and not field.ascending:
            raise ValueError(f"aggregate {field.aggregate} needs numeric values, and no null")
        return field

    def _add(self, field: Field) -> None:
        if field.name not in self.cases and len(self.cases) == MAX_FIELDS:
            raise ValueError(f"with it, the schema has more than {MAX_FIELDS} fields")
        if len(field.conditions) > MAX_NESTING:
            raise ValueError(f"depends on a chain of more than {MAX_NESTING} fields")
        if field.combine in ("any", "all") and not (field.is_boolean or field.label_counts):
            raise ValueError(f"combine {field.combine} is for a boolean or a list")
        own = "".join([field.name, field.description, field.question])
        values = "".join([*field.texts, *field.notes])
        num_questions = len(field.texts) if field.label_counts else 1
        # Each question has the field's own text, and each answer its name and conditions.
        num_characters = num_questions * len(own) + len(values) + len(field.texts) * len(field.id)
        self._spend(num_questions, num_characters)
        (own + values).encode()
        for id_ in {field.name, field.id, *(variable.id for variable in field.variables)}:
            if self._owners.setdefault(id_, field.path) != field.path:
                raise ValueError("another field has the same name")
        self.cases.setdefault(field.name, []).append(field)
        self.sizes[field.name, field.conditions] = len(field.texts)

    def _spend(self, num_questions: int, num_characters: int) -> None:
        self._num_questions += num_questions
        if self._num_questions > MAX_QUESTIONS:
            raise ValueError(
                f"with it, the schema asks over {MAX_QUESTIONS:,} questions. A list asks one for"
                " each label, and a dependent field one for each combination of values above it"
            )
        self._num_characters += num_characters
        if self._num_characters > MAX_BODY_BYTES:
            raise ValueError(f"with it, the schema expands to over {MAX_BODY_BYTES:,} characters")


def _make_field(place: _Place, choices: list[Choice], **details: Any) -> Field:
    check_count(len(choices))
    texts, notes = zip(*choices, strict=True)
    field = place.make_field(texts, notes=notes if any(notes) else (), **details)
    check_distinct(field.values, field.keys)
    return field


def _describe_group(variants: list[Spec]) -> str:
    """Pydantic writes each model's docstring there."""
    return " ".join(filter(None, map(find_description, variants)))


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
