from dataclasses import dataclass
from typing import Generic, TypeVar

from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.response import FieldAnswer

Instance = TypeVar("Instance")


@dataclass(frozen=True, repr=False)
class Answer(Generic[Instance]):
    """For one text: an instance of the schema with its probabilities, or why there is none."""

    _outcome: Instance | DecisionError
    fields: dict[str, FieldAnswer]
    """By name, with dots for nested ones."""
    model: str | None = None
    """With `cascade`, the one that answered."""
    reasoning: str | None = None
    """With `reasoning_tokens`, what the model wrote first."""
    truncated: bool = False
    """With `truncate`: whether the model read only a part of the text."""

    @property
    def error(self) -> DecisionError | None:
        return self._outcome if isinstance(self._outcome, DecisionError) else None

    @property
    def value(self) -> Instance:
        """Raises `error`, if there is one."""
        if isinstance(self._outcome, DecisionError):
            raise self._outcome
        return self._outcome

    @property
    def probabilities(self) -> dict[str, float]:
        """Of each field's reported value."""
        return {name: field.probability for name, field in self.fields.items()}

    @property
    def abstain(self) -> bool:
        """With `max_error`: whether the text failed, or any field is not covered by it."""
        return self.error is not None or any(field.abstain for field in self.fields.values())

    def __repr__(self) -> str:
        mark = ", truncated=True" if self.truncated else ""
        return f"Answer({self._outcome!r}, probabilities={self.probabilities}{mark})"
