"""From scores, embeddings and whatever labels there are, to a profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from decision.answers.fields import (
    VariableScores,
    answer_fields,
    is_sure,
    make_even_scores,
    weigh_decision,
)
from decision.calibration.correction import Corrector, pack, unpack
from decision.calibration.familiarity import is_unfamiliar
from decision.calibration.thresholds import find_cascade_floor
from decision.prompt.wordings import WORDINGS
from decision.schema.field import Field, list_fixed, list_variables
from treeserve.calibration.drift import make_reference
from treeserve.calibration.fit.candidates import WHOLE
from treeserve.calibration.fit.corrections import MIN_FIT_ROWS, Depth, Learned, Observations, learn
from treeserve.calibration.fit.familiarity import find_floors
from treeserve.calibration.fit.split import MIN_ROWS, Split
from treeserve.calibration.marks import Marks, mark_rows
from treeserve.calibration.rows.dataset import Record
from treeserve.calibration.rows.labels import Label, as_label
from treeserve.calibration.scoring.scores import Answers, Embedded, Scored
from treeserve.files.table import FileError
from treeserve_client.wire.profile import (
    Cascade,
    EmbeddingSpace,
    Familiarity,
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
    depths: list[Depth]


@dataclass(frozen=True)
class Calibrator:
    fields: Sequence[Field]
    setup: Setup
    records: Mapping[int, Record]
    target: Scored
    embedded: Embedded | None = None
    goal: CascadeGoal | None = None
    last_layer: int | None = None
    """Of the target, that the profile may need."""

    def calibrate(self, split: Split, data_digest: str) -> tuple[Profile, list[Trial]]:
        """The first trial backs the guarantees, and the last answers the other requests."""
        mean = self._find_mean(split.fitted + split.reserved)
        trials = [self._run_trial(split.fitted, split.reserved, split.held_out, mean)]
        if split.held_out:
            trials.append(self._run_trial(split.fitted + split.held_out, split.reserved, [], mean))
        stages = [stage for t in trials for stage in (t.fit.target, t.fit.cascade) if stage]
        space = None
        if self.embedded and any(s.uses_embedder or s.checks_similarity for s in stages):
            space = EmbeddingSpace(
                weights=self.embedded.weights, mean=pack(mean), prompt=self.embedded.prompt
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

    def _run_trial(
        self, fitted: list[int], reserved: list[int], held_out: list[int], mean: np.ndarray
    ) -> Trial:
        labels = {n: self.records[n].labels.by_field for n in fitted}
        (corrections, _, depths), answers = self._learn(self.target, labels, reserved + held_out)
        marks, floors = self._mark(answers, held_out), None
        if held_out:
            has_masses = any(correction.uses_scores for correction in corrections.values())
            scored = self.target if has_masses else None
            floors = find_floors(list_fixed(self.fields), fitted + reserved, scored, self.embedded)
        unfamiliar = self._find_unfamiliar(floors, held_out, mean)
        forecasting = self._choose_forecasting(fitted, held_out)
        stage = Stage(
            weights=self.target.weights,
            corrections=corrections,
            holdout=marks.to_holdout(self._mark(answers, forecasting), unfamiliar),
            reference=self._make_reference(answers, mean),
            familiarity=floors,
            has_pointers=any(field.pointer for field in self.fields),
        )
        cascade, escalated = None, 1.0
        if self.goal:
            cascade, escalated = self._fit_cascade(stage, answers, fitted, reserved, held_out, mean)
        marks = marks if held_out else self._mark(answers, fitted)
        return Trial(Fit(target=stage, cascade=cascade), marks, escalated, depths)

    def _fit_cascade(
        self,
        target: Stage,
        wanted: Mapping[int, Answers],
        fitted: list[int],
        reserved: list[int],
        held_out: list[int],
        mean: np.ndarray,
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
            (corrections, *_), answers = self._learn(draft, labels, reserved + held_out)
            sureness = [weigh_decision(answers[n]) if n in answers else 0 for n in tested]
            agree = [
                self._as_labels(answers.get(n, wanted[n])) == self._as_labels(wanted[n])
                for n in tested
            ]
            threshold = find_cascade_floor(sureness, agree, agreement, confidence)
        else:
            corrections, answers, threshold = target.corrections, dict(wanted), 0
        kept = {n: own for n, own in answers.items() if is_sure(own, threshold)}
        # The floors of label mass are the target's own.
        floors = target.familiarity and target.familiarity.model_copy(update={"label_masses": {}})
        unfamiliar = self._find_unfamiliar(floors, held_out, mean)
        escalated = [n for n in held_out if n not in kept]
        unfamiliar |= self._find_unfamiliar(target.familiarity, escalated, mean)
        served, forecasting = {**wanted, **kept}, self._choose_forecasting(fitted, held_out)
        cascade = Cascade(
            role="draft" if draft else "embedder",
            weights=first.weights,
            corrections=corrections,
            holdout=self._mark(served, held_out).to_holdout(
                self._mark(served, forecasting), unfamiliar
            ),
            reference=self._make_reference(served, mean),
            familiarity=floors,
            threshold=threshold,
            agreement=agreement,
        )
        return cascade, fmean(n not in kept for n in tested)

    def _learn(
        self, scored: Scored | None, labels: Mapping[int, Mapping[str, Label]], others: list[int]
    ) -> tuple[Learned, dict[int, Answers]]:
        """Also answers the fitted rows and the others, each as a new row would be answered."""
        vectors = self.embedded.vectors if self.embedded else {}
        version, layout = self.setup.prompt_version, cast(Layout, self.setup.layout)
        is_unleaned = isinstance(version, int) and WORDINGS[version][layout].lean_probes
        evidence = Observations(
            scored.stack(self.fields, labels) if scored else None,
            np.array([vectors.get(n, ()) for n in labels]),
            self.embedded.names if self.embedded else {},
            [*labels.values()],
            not is_unleaned,
        )
        max_depth = WHOLE
        if scored and scored.layers:
            read_states = partial(scored.stack_states, len(list_variables(self.fields)), labels)
            evidence, max_depth = (
                replace(evidence, read_states=read_states),
                self.last_layer or WHOLE,
            )
        corrections, unseen, _ = learned = learn(list_fixed(self.fields), evidence, max_depth)
        scores = {
            n: {id_: VariableScores(rows[index].tolist(), None, 0) for id_, rows in unseen.items()}
            for index, n in enumerate(labels)
        }
        correct = Corrector(corrections).correct
        raw = scored.rows if scored else dict.fromkeys(others, make_even_scores(self.fields))
        for n in filter(raw.__contains__, others):
            states = scored.raw[n].to_states(self.fields) if scored and scored.layers else None
            scores[n] = correct(raw[n], vectors.get(n), states)
        pointed = {n: own.read_pointed() for n, own in scored.raw.items()} if scored else {}
        answers = {
            n: answer_fields(self.fields, own, pointed.get(n, {})) for n, own in scores.items()
        }
        return learned, answers

    def _choose_forecasting(self, fitted: list[int], held_out: list[int]) -> list[int]:
        """The rows whose errors forecast the held-out rows'. Suggested rows are harder."""
        return [n for n in fitted if not self.records[n].is_suggested] if held_out else []

    def _make_reference(self, answers: Mapping[int, Answers], mean: np.ndarray) -> Reference | None:
        rows = [n for n in answers if not self.records[n].is_suggested]
        if len(rows) < MIN_ROWS:
            return None
        similarities = []
        if self.embedded:
            vectors = np.array([self.embedded.vectors[n] for n in rows])
            similarities = (vectors @ mean).tolist()
        return make_reference(self.fields, [answers[n] for n in rows], similarities)

    def _find_mean(self, rows: Sequence[int]) -> np.ndarray:
        """The direction of their embeddings, as a profile stores it."""
        if not self.embedded:
            return np.empty(0)
        total = np.sum([self.embedded.vectors[n] for n in rows], axis=0)
        return unpack(pack(total / np.linalg.norm(total)))

    def _find_unfamiliar(
        self, floors: Familiarity | None, rows: Sequence[int], mean: np.ndarray
    ) -> set[int]:
        def is_below(n: int) -> bool:
            similarity = float(self.embedded.vectors[n] @ mean) if self.embedded else None
            return is_unfamiliar(floors, self.target.read_label_masses(self.fields, n), similarity)

        return set(filter(is_below, rows))

    def _mark(self, answers: Mapping[int, Answers], rows: Sequence[int]) -> Marks:
        return mark_rows(self.fields, answers, self.records, rows)

    def _as_labels(self, answers: Answers) -> dict[str, Label]:
        return {field.name: as_label(field, answers[field.name].value) for field in self.fields}
