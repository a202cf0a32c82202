"""From raw scores and whatever labels there are, to a profile's stages."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from decision.answers.fields import answer_fields, weigh_decision
from decision.calibration.correction import Corrector
from decision.calibration.profile import MAX_HELD_OUT_ROWS, Cascade, Correction, Stage, Weights
from decision.calibration.thresholds import ANSWER_ALL, count_rows_for_error, find_cascade_floor
from decision.response import FieldAnswer
from decision.schema.field import Field
from treeserve.calibration.corrections import RowScores, fit_corrections
from treeserve.calibration.labels import Label, Labels
from treeserve.calibration.marks import Marks, as_label
from treeserve.files.table import FileError

MIN_ROWS = 20
# Every request carries a mark for each field of each held-out row.
_MAX_HELD_OUT_MARKS = 80_000

Answers = Mapping[str, FieldAnswer]


@dataclass(frozen=True)
class Scored:
    weights: Weights
    rows: dict[int, RowScores]
    """By row number, without those that failed."""


class Split:
    """Thresholds need labelled rows that no fit has seen. Raises `FileError` if rows are few."""

    def __init__(
        self, labels: Mapping[int, Labels], num_fields: int, held_out_share: float
    ) -> None:
        rows = random.Random(0).sample(sorted(labels), len(labels))
        labelled = [row for row in rows if labels[row].by_field]
        limit = min(MAX_HELD_OUT_ROWS, _MAX_HELD_OUT_MARKS // num_fields)
        self.held_out = labelled[: min(limit, round(held_out_share * len(labelled)))]
        held_out = set(self.held_out)
        self.fitted = [row for row in rows if row not in held_out]
        if len(rows) < MIN_ROWS or not self.fitted:
            raise FileError(f"has {len(rows)} usable rows; calibration needs {MIN_ROWS} or more")

    def divide_for_cascade(
        self, agreement: float, confidence: float
    ) -> tuple[list[int], list[int]]:
        """Rows that fit the draft to the target, and rows that then set its threshold."""
        half, needed = len(self.fitted) // 2, count_rows_for_error(1 - agreement, confidence)
        if half < needed:
            raise FileError(
                f"has {len(self.fitted):,} rows that are not held out; an agreement of {agreement}"
                f" needs {2 * needed:,}, labelled or not"
            )
        return self.fitted[:half], self.fitted[half:]


class Calibrator:
    def __init__(
        self,
        fields: Sequence[Field],
        target: Scored,
        labels: Sequence[Labels],
        held_out_share: float,
    ) -> None:
        self._fields, self._labels = fields, labels
        self._split = split = Split(
            {n: labels[n] for n in target.rows}, len(fields), held_out_share
        )
        corrections = self._fit(target, {n: labels[n].by_field for n in split.fitted})
        self._answers = self._answer(target, corrections)
        self.marks = self._mark(self._answers)
        """Of the held-out rows."""
        holdout = self.marks.to_holdout()
        self.stage = Stage(weights=target.weights, corrections=corrections, holdout=holdout)

    def calibrate_cascade(
        self, draft: Scored, agreement: float, confidence: float
    ) -> tuple[Cascade, float]:
        """Also gives the share of rows that the draft answers."""
        fitted, tested = self._split.divide_for_cascade(agreement, confidence)
        if not (
            wanted := {n: self._as_labels(self._answers[n]) for n in fitted if n in draft.rows}
        ):
            raise FileError("has no rows that the drafter could answer")
        corrections = self._fit(draft, wanted)
        answers = self._answer(draft, corrections)
        sureness = {n: weigh_decision(own) for n, own in answers.items()}
        agree = [
            self._as_labels(answers.get(n, self._answers[n])) == self._as_labels(self._answers[n])
            for n in tested
        ]
        threshold = find_cascade_floor(
            [sureness.get(n, 0) for n in tested], agree, agreement, confidence
        )
        kept = {n: own for n, own in answers.items() if sureness[n] > (threshold or ANSWER_ALL)}
        cascade = Cascade(
            weights=draft.weights,
            corrections=corrections,
            holdout=self._mark(self._answers | kept).to_holdout(),
            threshold=threshold,
            agreement=agreement,
        )
        return cascade, fmean(n in kept for n in tested)

    def _fit(
        self, scored: Scored, labels: Mapping[int, Mapping[str, Label]]
    ) -> dict[str, Correction]:
        return fit_corrections(self._fields, [scored.rows[n] for n in labels], [*labels.values()])

    def _answer(self, scored: Scored, corrections: Mapping[str, Correction]) -> dict[int, Answers]:
        correct = Corrector(corrections).correct
        return {n: answer_fields(self._fields, correct(row), {}) for n, row in scored.rows.items()}

    def _mark(self, answers: Mapping[int, Answers]) -> Marks:
        marks = Marks(self._fields)
        for n in self._split.held_out:
            marks.add(answers[n], self._labels[n])
        return marks

    def _as_labels(self, answers: Answers) -> dict[str, Label]:
        return {field.name: as_label(field, answers[field.name].value) for field in self._fields}
