import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from decision.response import Value
from decision.schema.order import Order

Aggregate: TypeAlias = Literal["mode", "median", "mean"]
BOOLEAN_TEXTS = ("true", "false")


@dataclass(frozen=True)
class Field:
    """One question, and every answer that it allows."""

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
    order: Order = Order()  # noqa: RUF009
    """In which its values are shown."""

    @cached_property
    def name(self) -> str:
        return ".".join(self.path)

    @cached_property
    def id(self) -> str:
        """Unlike the name, it differs between the variables of one field."""
        return self.name if self.label is None else f"{self.name}[{self.label}]"

    @property
    def is_boolean(self) -> bool:
        return self.label_counts is None and set(self.texts) == set(BOOLEAN_TEXTS)

    @cached_property
    def variables(self) -> list["Field"]:
        """The random variables that are scored: the field itself, or a boolean for each label."""
        if self.label_counts is None:
            return [self]
        variable = replace(self, texts=BOOLEAN_TEXTS, step=None, label_counts=None)
        notes = self.notes or [""] * len(self.texts)
        return [
            replace(variable, label=text, notes=(note, ""))
            for text, note in zip(self.texts, notes, strict=True)
        ]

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

    @cached_property
    def _indices(self) -> dict[tuple[type, Value], int]:
        # With the type, as True equals 1.
        return {(type(value), value): index for index, value in enumerate(self.values)}

    @cached_property
    def ascending(self) -> list[tuple[float, int]]:
        """Each value with its index, lowest first. Empty unless all values are numbers."""
        numbers = [
            (value, index)
            for index, value in enumerate(self.values)
            if isinstance(value, int | float) and not isinstance(value, bool)
        ]
        return sorted(numbers) if len(numbers) == len(self.values) else []


def list_variables(fields: Iterable[Field]) -> list[Field]:
    return [variable for field in fields for variable in field.variables]
