import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from treeserve_client.wire.response import FieldDescription, Value

Aggregate: TypeAlias = Literal["mode", "median", "mean"]
Combine: TypeAlias = Literal["any", "all", "mean", "best"]
BOOLEAN_TEXTS = ("true", "false")


class Condition(NamedTuple):
    """That the field of this name has the value with this text."""

    name: str
    text: str


class SpanSpec(NamedTuple):
    is_nullable: bool
    is_list: bool
    pattern: str | None
    max_words: int | None
    source: str | None
    """The key of a record that it must come from."""


class RowChoices(NamedTuple):
    key: str
    is_nullable: bool


class Shortlist(NamedTuple):
    size: int


@dataclass(frozen=True)
class Field:
    """One thing to decide, and every answer that it allows."""

    path: tuple[str, ...]
    """The names of the objects that hold it, and then its own."""
    texts: tuple[str, ...]
    """Each value as the JSON text that is scored, in the schema's order."""
    description: str = ""
    step: str | None = None
    """The spacing, if the numbers are a range."""
    aggregate: Aggregate = "mode"
    notes: tuple[str, ...] = ()
    """Each value's own description, if any has one."""
    question: str = ""
    """In the question layout, this takes the place of name and description."""
    label_counts: range | None = None
    """How many of the values may apply at once, if the answer is a list."""
    is_presence: bool = False
    """It asks whether the optional object at `path` is there."""
    label: str | None = None
    """In a variable of a multi-label field, the text of the value that it asks about."""
    cases: tuple["Field", ...] = ()
    """If it depends on other fields: what it is under each of their values. `texts` joins them."""
    conditions: tuple[Condition, ...] = ()
    """In a case, what it presumes, outermost first. No two cases of a field hold at once."""
    is_omissible: bool = False
    """A member of a union, which is left out of the decision if none of its cases holds."""
    pointer: SpanSpec | RowChoices | Shortlist | None = None
    """How each context gives it values of its own. Only a shortlist then has `texts`."""
    shortlist: int | None = None
    """The size that the schema asks for. With 0, it asks for none."""
    combine: Combine | None = None
    """How the answers of a long context's pieces give one, if the schema says."""

    @cached_property
    def name(self) -> str:
        return ".".join(self.path)

    @cached_property
    def id(self) -> str:
        """Unlike the name, it differs between the variables and cases of one field."""
        label = "" if self.label is None else f"[{self.label}]"
        return self.name + label + "".join(f"|{name}={text}" for name, text in self.conditions)

    @property
    def is_boolean(self) -> bool:
        return self.label_counts is None and set(self.texts) == set(BOOLEAN_TEXTS)

    @property
    def is_open(self) -> bool:
        """Whether its values are not in the schema."""
        return not self.texts

    @property
    def is_list(self) -> bool:
        return (
            self.pointer.is_list if isinstance(self.pointer, SpanSpec) else bool(self.label_counts)
        )

    @property
    def allows_null(self) -> bool:
        if isinstance(self.pointer, SpanSpec | RowChoices):
            return self.pointer.is_nullable
        return (type(None), None) in self._indices

    @cached_property
    def variables(self) -> list["Field"]:
        """What the schema's own tree scores: the field itself, or a boolean for each label."""
        if self.pointer:
            return []
        if self.label_counts is None:
            return [self]
        variable = replace(self, texts=BOOLEAN_TEXTS, step=None, label_counts=None, cases=())
        notes = self.notes or [""] * len(self.texts)
        return [
            replace(variable, label=text, notes=(note, ""))
            for text, note in zip(self.texts, notes, strict=True)
        ]

    @property
    def openings(self) -> list[str]:
        """How a list can begin: with each label as its only one, with each and more, or empty."""
        return [*(f"[{t}]" for t in self.texts), *(f"[{t}," for t in self.texts), "[]"]

    @cached_property
    def values(self) -> list[Value]:
        values: list[Value] = json.loads(f"[{','.join(self.texts)}]")
        return values

    @cached_property
    def keys(self) -> list[str]:
        pairs = zip(self.values, self.texts, strict=True)
        return [value if isinstance(value, str) else text for value, text in pairs]

    def find(self, value: Value) -> int:
        """The index of one of its values."""
        return self._indices[type(value), value]

    def holds(self, chosen: Mapping[str, object], *, is_partial: bool = False) -> bool:
        """With `is_partial`, a field that is missing from `chosen` may have any value."""
        return all(
            json.dumps(chosen[name]) == spelling if name in chosen else is_partial
            for name, spelling in self._presumed
        )

    @cached_property
    def _presumed(self) -> list[tuple[str, str]]:
        # Spelt one way, as one range may write 0.5 where another writes 0.50.
        return [(name, json.dumps(json.loads(text))) for name, text in self.conditions]

    @cached_property
    def _indices(self) -> dict[tuple[type, Value], int]:
        # With the type, as True equals 1.
        return {(type(value), value): index for index, value in enumerate(self.values)}

    @cached_property
    def ascending(self) -> list[tuple[float, int]]:
        """Each value with its index, lowest first. Empty unless all values are numbers."""
        return self.numbers if len(self.numbers) == len(self.values) else []

    @cached_property
    def numbers(self) -> list[tuple[float, int]]:
        """The same, but there may be a null beside them."""
        numbers = [
            (value, index)
            for index, value in enumerate(self.values)
            if isinstance(value, int | float) and not isinstance(value, bool)
        ]
        is_numeric = len(numbers) + (None in self.values) == len(self.values)
        return sorted(numbers) if is_numeric and not self.label_counts else []

    def describe(self) -> FieldDescription:
        return FieldDescription(
            name=self.name,
            values=[] if self.pointer else self.values,
            keys=[] if self.pointer else self.keys,
            is_list=self.is_list,
            is_numeric=bool(self.numbers and not self.pointer),
            kind=_KINDS[type(self.pointer)] if self.pointer else None,
        )


_KINDS: Mapping[type, Literal["span", "choices_from", "shortlist"]] = {
    SpanSpec: "span",
    RowChoices: "choices_from",
    Shortlist: "shortlist",
}


def find_root(field: Field) -> str:
    """The name of its outermost parent, or else its own."""
    return field.cases[0].conditions[0].name if field.cases else field.name


def list_fixed(fields: Iterable[Field]) -> list[Field]:
    """Those whose values are the same for every context."""
    return [field for field in fields if not field.pointer]


def is_phrase(value: Value) -> bool:
    return isinstance(value, str) and " " in value.strip()


def list_cases(fields: Iterable[Field]) -> list[Field]:
    """A field that depends on no other is its own only case."""
    return [case for field in fields for case in field.cases or [field]]


def list_variables(fields: Iterable[Field]) -> list[Field]:
    return [variable for field in fields for variable in field.variables]
