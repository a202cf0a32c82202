"""What a model made of some rows, before any correction."""

from base64 import b64decode
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Self, TypeAlias

import msgspec
import numpy as np

from decision.answers.fields import VariableScores, answer_field
from decision.schema.field import Field, list_fixed, list_variables
from decision.scoring.states import States
from treeserve.calibration.rows.labels import as_label, as_value
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import FieldAnswer, Result

RowScores: TypeAlias = dict[str, VariableScores]
"""One row's, by variable."""
Answers: TypeAlias = dict[str, FieldAnswer]


class RawAnswer(msgspec.Struct, frozen=True):
    """One row's result. Each list has an entry for each field whose values are fixed."""

    probabilities: list[list[float]]
    reported: list[list[int]]
    seconds: float | None
    """That it took to score, if it was timed."""
    label_masses: list[float | None] = []
    states: dict[int, bytes] = {}
    """By layer: those of all the variables, as 16-bit floats."""
    pointed: dict[str, str] = {}
    """The answers of the other fields, as JSON."""

    @classmethod
    def of(cls, result: Result, fields: Sequence[Field], seconds: float | None) -> Self:
        pointed = {f.name: result.fields[f.name].model_dump_json() for f in fields if f.pointer}
        fields = list_fixed(fields)
        by_variable = (
            [result.hidden_states[v.id] for v in list_variables(fields)]
            if result.hidden_states
            else [{}]
        )
        return cls(
            [list((result.fields[f.name].probabilities or {}).values()) for f in fields],
            [sorted(as_label(f, result.fields[f.name].value)) for f in fields],
            seconds,
            [result.fields[f.name].label_mass for f in fields],
            {n: b"".join(b64decode(own[n]) for own in by_variable) for n in by_variable[0]},
            pointed,
        )

    def to_states(self, fields: Sequence[Field]) -> States:
        ids = [variable.id for variable in list_variables(fields)]
        return {
            (id_, layer): state
            for layer in self.states
            for id_, state in zip(ids, self.read_layer(layer, len(ids)), strict=True)
        }

    def read_layer(self, layer: int, num_variables: int) -> np.ndarray:
        return np.frombuffer(self.states[layer], "<f2").reshape(num_variables, -1)

    def to_scores(self, fields: Sequence[Field]) -> RowScores:
        scores: RowScores = {}
        for own, chances, mass in zip_longest(
            list_fixed(fields), self.probabilities, self.label_masses
        ):
            rows = [[chance, 1 - chance] for chance in chances] if own.label_counts else [chances]
            for variable, row in zip(own.variables, rows, strict=True):
                scores[variable.id] = VariableScores(row, mass, 0)
        return scores

    def read_pointed(self) -> Answers:
        return {name: FieldAnswer.model_validate_json(own) for name, own in self.pointed.items()}

    def to_answers(self, fields: Sequence[Field]) -> Answers:
        scores = self.to_scores(fields)
        return self.read_pointed() | {
            f.name: answer_field(
                f, as_value(f, frozenset(own)), [scores[v.id] for v in f.variables]
            )
            for f, own in zip(list_fixed(fields), self.reported, strict=True)
        }


@dataclass(frozen=True)
class Scored:
    weights: Weights
    rows: dict[int, RowScores]
    """By row number, without those that failed."""
    raw: dict[int, RawAnswer] = field(default_factory=dict)
    layers: Sequence[int] = ()
    """Those whose hidden states `raw` has."""

    def stack_states(
        self, num_variables: int, rows: Collection[int], index: int
    ) -> dict[int, np.ndarray]:
        """By layer, these rows' states of the variable with this index."""
        return {
            layer: np.array([self.raw[n].read_layer(layer, num_variables)[index] for n in rows])
            for layer in self.layers
        }

    def read_label_masses(self, fields: Sequence[Field], row: int) -> dict[str, float | None]:
        return {
            field.name: self.rows[row][field.variables[0].id].label_mass
            for field in list_fixed(fields)
        }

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
