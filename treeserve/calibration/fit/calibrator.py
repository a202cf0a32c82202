"""From scores, embeddings and whatever labels there are, to a profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from decision.answers.fields import VariableScores, answer_fields, is_sure, weigh_decision
from decision.calibration.correction import Corrector, make_even_scores, pack, unpack
from decision.calibration.thresholds import find_cascade_floor
from decision.prompt.wordings import WORDINGS
from decision.schema.field import Field
from treeserve.calibration.drift import make_reference
from treeserve.calibration.fit.corrections import MIN_FIT_ROWS, Evidence, learn
from treeserve.calibration.fit.split import MIN_ROWS, Split
from treeserve.calibration.marks import Marks, mark_rows
from treeserve.calibration.rows.dataset import Record
from treeserve.calibration.rows.labels import Label, as_label
from treeserve.calibration.scoring.scores import Answers, Embedded, Scored
from treeserve.files.table import FileError
from treeserve_client.wire.profile import (
    Cascade,
    Correction,
    EmbeddingSpace,
    Fit,
    Profile,
    Reference,
    Setup,
    Stage,
)
from treeserve_client.wire.request import Layout


class CascadeGoal(NamedTuple):
    agreement: float
    confidence: float
    draft: Scored | None = None
    """Without it, the embedder answers first."""


class Trial(NamedTuple):
    """One fit, and how it did on rows that it had not seen."""

    fit: Fit
    marks: Marks
    """Of the held-out rows. If it has none, of the others, by cross-validation."""
    escalated: float
    """The share that its cascade sends to the target."""


@dataclass(frozen=True)
class Calibrator:
    fields: Sequence[Field]
    setup: Setup
    records: Mapping[int, Record]
    target: Scored
    embedded: Embedded | None = None
    goal: CascadeGoal | None = None

    def calibrate(self, split: Split, data_digest: str) -> tuple[Profile, list[Trial]]:
        """The first trial backs the guarantees, and the last answers the other requests."""
        trials = [self._run_trial(split.fitted, split.reserved, split.held_out)]
        if split.held_out:
            trials.append(self._run_trial(split.fitted + split.held_out, split.reserved, []))
        stages = [stage for t in trials for stage in (t.fit.target, t.fit.cascade) if stage]
        space = None
        if self.embedded and any(stage.uses_embedder for stage in stages):
            space = EmbeddingSpace(
                weights=self.embedded.weights, mean=pack(self._mean), prompt=self.embedded.prompt
            )
        profile = Profile(
            version=2,
            setup=self.setup,
            data_digest=data_digest,
            target=trials[0].fit.target,
            cascade=trials[0].fit.cascade,
            refit=trials[1].fit if split.held_out else None,
            embedder=space,
        )
        return profile, trials

    def _run_trial(self, fitted: list[int], reserved: list[int], held_out: list[int]) -> Trial:
        labels = {n: self.records[n].labels.by_field for n in fitted}
        corrections, answers = self._learn(self.target, labels, reserved + held_out)
        marks = self._mark(answers, held_out)
        stage = Stage(
            weights=self.target.weights,
            corrections=corrections,
            holdout=marks.to_holdout(),
            reference=self._make_reference(answers),
        )
        cascade, escalated = None, 1.0
        if self.goal:
            cascade, escalated = self._fit_cascade(stage, answers, fitted, reserved, held_out)
        marks = marks if held_out else self._mark(answers, fitted)
        return Trial(Fit(target=stage, cascade=cascade), marks, escalated)

    def _fit_cascade(
        self,
        target: Stage,
        wanted: Mapping[int, Answers],
        fitted: list[int],
        reserved: list[int],
        held_out: list[int],
    ) -> tuple[Cascade, float]:
        """Nothing in it but its outcomes depends on the held-out rows."""
        assert self.goal
        agreement, confidence, draft = self.goal
        first = draft or self.embedded
        assert first
        tested = reserved or fitted
        if target.uses_model:
            # Where a row has no label, the target's answer stands for one.
            labels = {
                n: self._as_labels(wanted[n]) | self.records[n].labels.by_field
                for n in fitted
                if not draft or n in draft.rows
            }
            if len(labels) < MIN_FIT_ROWS:
                raise FileError("has too few rows that the cascade's first model could answer")
            corrections, answers = self._learn(draft, labels, reserved + held_out)
            sureness = [weigh_decision(answers[n]) if n in answers else 0 for n in tested]
            agree = [
                self._as_labels(answers.get(n, wanted[n])) == self._as_labels(wanted[n])
                for n in tested
            ]
            threshold = find_cascade_floor(sureness, agree, agreement, confidence)
        else:
            corrections, answers, threshold = target.corrections, dict(wanted), 0
        kept = {n: own for n, own in answers.items() if is_sure(own, threshold)}
        cascade = Cascade(
            role="draft" if draft else "embedder",
            weights=first.weights,
            corrections=corrections,
            holdout=self._mark({**wanted, **kept}, held_out).to_holdout(),
            reference=self._make_reference({**wanted, **kept}),
            threshold=threshold,
            agreement=agreement,
        )
        return cascade, fmean(n not in kept for n in tested)

    def _learn(
        self, scored: Scored | None, labels: Mapping[int, Mapping[str, Label]], others: list[int]
    ) -> tuple[dict[str, Correction], dict[int, Answers]]:
        """Also answers the fitted rows and the others, each as a new row would be answered."""
        vectors = self.embedded.vectors if self.embedded else {}
        wording = WORDINGS[self.setup.prompt_version][cast(Layout, self.setup.layout)]
        evidence = Evidence(
            scored.stack(self.fields, labels) if scored else None,
            np.array([vectors.get(n, ()) for n in labels]),
            self.embedded.names if self.embedded else {},
            [*labels.values()],
            not wording.corrects_lean,
        )
        corrections, unseen = learn(self.fields, evidence)
        scores = {
            n: {id_: VariableScores(rows[index].tolist(), None, 0) for id_, rows in unseen.items()}
            for index, n in enumerate(labels)
        }
        correct = Corrector(corrections).correct
        raw = scored.rows if scored else dict.fromkeys(others, make_even_scores(self.fields))
        scores |= {n: correct(raw[n], vectors.get(n)) for n in others if n in raw}
        return corrections, {n: answer_fields(self.fields, own, {}) for n, own in scores.items()}

    def _make_reference(self, answers: Mapping[int, Answers]) -> Reference | None:
        rows = [n for n in answers if not self.records[n].is_suggested]
        if len(rows) < MIN_ROWS:
            return None
        similarities = []
        if self.embedded:
            vectors = np.array([self.embedded.vectors[n] for n in rows])
            similarities = (vectors @ self._mean).tolist()
        return make_reference(self.fields, [answers[n] for n in rows], similarities)

    @property
    def _mean(self) -> np.ndarray:
        assert self.embedded
        total = np.sum([*self.embedded.vectors.values()], axis=0)
        return unpack(pack(total / np.linalg.norm(total)))

    def _mark(self, answers: Mapping[int, Answers], rows: Sequence[int]) -> Marks:
        return mark_rows(self.fields, answers, self.records, rows)

    def _as_labels(self, answers: Answers) -> dict[str, Label]:
        return {field.name: as_label(field, answers[field.name].value) for field in self.fields}
