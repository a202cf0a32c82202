"""What a model made of some rows, before any correction."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import msgspec
import numpy as np

from decision.answers.fields import VariableScores, answer_field
from decision.schema.field import Field, list_variables
from treeserve.calibration.rows.labels import as_label, as_value
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import FieldAnswer, Result

RowScores: TypeAlias = dict[str, VariableScores]
"""One row's, by variable."""
Answers: TypeAlias = dict[str, FieldAnswer]


class RawAnswer(msgspec.Struct, frozen=True):
    """One row's result as numbers alone, with an entry for each field."""

    probabilities: list[list[float]]
    reported: list[list[int]]
    seconds: float | None
    """That it took to score, if it was timed."""

    @classmethod
    def of(cls, result: Result, fields: Sequence[Field], seconds: float | None) -> Self:
        return cls(
            [list((result.fields[f.name].probabilities or {}).values()) for f in fields],
            [sorted(as_label(f, result.fields[f.name].value)) for f in fields],
            seconds,
        )

    def to_scores(self, fields: Sequence[Field]) -> RowScores:
        scores: RowScores = {}
        for own, chances in zip(fields, self.probabilities, strict=True):
            rows = [[chance, 1 - chance] for chance in chances] if own.label_counts else [chances]
            for variable, row in zip(own.variables, rows, strict=True):
                scores[variable.id] = VariableScores(row, None, 0)
        return scores

    def to_answers(self, fields: Sequence[Field]) -> Answers:
        scores = self.to_scores(fields)
        return {
            f.name: answer_field(
                f, as_value(f, frozenset(own)), [scores[v.id] for v in f.variables]
            )
            for f, own in zip(fields, self.reported, strict=True)
        }


@dataclass(frozen=True)
class Scored:
    weights: Weights
    rows: dict[int, RowScores]
    """By row number, without those that failed."""
    raw: dict[int, RawAnswer] = field(default_factory=dict)

    def stack(self, fields: Sequence[Field], rows: Collection[int]) -> dict[str, np.ndarray]:
        """By variable, these rows' probabilities."""
        return {
            variable.id: np.array([self.rows[n][variable.id].probabilities for n in rows])
            for variable in list_variables(fields)
        }

    @property
    def seconds_per_row(self) -> float:
        return float(np.mean([own.seconds for own in self.raw.values() if own.seconds is not None]))


@dataclass(frozen=True)
class Embedded:
    weights: Weights
    width: int
    vectors: dict[int, np.ndarray]
    """By row number."""
    names: dict[str, np.ndarray] = field(default_factory=dict)
    """Of the schema's own texts."""
    seconds_per_row: float = 0
    prompt: str | None = None
