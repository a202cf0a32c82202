"""Answers, marked against their labels."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from decision.answers.fields import weigh_decision
from decision.calibration.thresholds import forecast_errors
from decision.schema.field import Field
from treeserve.calibration.rows.dataset import Record
from treeserve.calibration.rows.labels import Label, Labels, as_label
from treeserve_client.wire.profile import FieldOutcomes, Holdout, Outcomes
from treeserve_client.wire.response import FieldAnswer


class Mark(NamedTuple):
    probability: float
    is_right: bool
    abstain: bool | None
    truth: float = 1.0
    """The lowest probability of a true value."""
    label: Label = frozenset()
    reported: Label = frozenset()
    prediction_set: Label | None = None
    expected_value: float | None = None
    row: int = 0


class Marks:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self.by_field: dict[str, list[Mark]] = {field.name: [] for field in fields}
        self.decisions: list[Mark] = []
        self.decision_labels: list[frozenset[tuple[str, Label]]] = []

    def add(self, answers: Mapping[str, FieldAnswer], labels: Labels, row: int = 0) -> None:
        """`answers` have all their probabilities."""
        marks = {
            field.name: _mark(field, answers[field.name], labels.by_field[field.name], row)
            for field in self.fields
            if field.name in labels.by_field
        }
        for name, mark in marks.items():
            self.by_field[name].append(mark)
        if labels.is_complete:
            is_right = all(mark.is_right for mark in marks.values())
            flags = [answer.abstain for answer in answers.values()]
            abstain = None if None in flags else any(flags)
            self.decisions.append(Mark(weigh_decision(answers), is_right, abstain, row=row))
            self.decision_labels.append(frozenset(labels.by_field.items()))

    def to_holdout(self, fitted: "Marks | None" = None, unfamiliar: Container[int] = ()) -> Holdout:
        """`fitted` are other rows' marks, and `unfamiliar` holds numbers of rows."""
        fitted = fitted or Marks(self.fields)
        fields = {
            name: FieldOutcomes(
                **dict(_list_outcomes(marks, fitted.by_field[name], unfamiliar)),
                truths=[m.truth for m in marks],
            )
            for name, marks in self.by_field.items()
        }
        decision = _list_outcomes(self.decisions, fitted.decisions, unfamiliar)
        return Holdout(fields=fields, decision=decision)


def mark_rows(
    fields: Sequence[Field],
    answers: Mapping[int, Mapping[str, FieldAnswer]],
    records: Mapping[int, Record],
    rows: Iterable[int],
) -> Marks:
    marks = Marks(fields)
    for n in rows:
        marks.add(answers[n], records[n].labels, n)
    return marks


def _mark(field: Field, answer: FieldAnswer, label: Label, row: int) -> Mark:
    chances, reported = answer.probabilities or {}, as_label(field, answer.value)
    return Mark(
        answer.probability,
        reported == label,
        answer.abstain,
        1.0 if field.pointer else min([1.0, *(chances[field.keys[index]] for index in label)]),
        label,
        reported,
        None if answer.prediction_set is None else as_label(field, answer.prediction_set),
        answer.expected_value,
        row,
    )


def _list_outcomes(marks: list[Mark], fitted: list[Mark], unfamiliar: Container[int]) -> Outcomes:
    forecast = []
    # Far fewer rows would mislead the search.
    if 0 < len(marks) <= 2 * len(fitted):
        forecast = forecast_errors([m.probability for m in fitted], [m.is_right for m in fitted])
    return Outcomes(
        probabilities=[mark.probability for mark in marks],
        are_right=[mark.is_right for mark in marks],
        unfamiliar=[index for index, mark in enumerate(marks) if mark.row in unfamiliar],
        forecast=forecast,
    )
