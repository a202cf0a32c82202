import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from decision.response import Value

Aggregate: TypeAlias = Literal["mode", "median", "mean"]


@dataclass(frozen=True)
class Field:
    """One question, and every answer that it allows."""

    name: str
    texts: tuple[str, ...]
    """Each value as the JSON text that is scored, in the schema's order."""
    description: str = ""
    step: str | None = None
    """The spacing, if the values are a range."""
    aggregate: Aggregate = "mode"

    @cached_property
    def values(self) -> list[Value]:
        values: list[Value] = json.loads(f"[{','.join(self.texts)}]")
        return values

    @cached_property
    def keys(self) -> list[str]:
        pairs = zip(self.values, self.texts, strict=True)
        return [value if isinstance(value, str) else text for value, text in pairs]

    @cached_property
    def ascending(self) -> list[tuple[float, int]]:
        """Each value with its index, lowest first. Empty unless all values are numbers."""
        numbers = [
            (value, index)
            for index, value in enumerate(self.values)
            if isinstance(value, int | float) and not isinstance(value, bool)
        ]
        return sorted(numbers) if len(numbers) == len(self.values) else []
