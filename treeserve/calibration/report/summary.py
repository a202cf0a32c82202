"""What `calibrate` says of the profile that it made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from decision.schema.field import Field, list_fixed
from treeserve.calibration.fit.calibrator import Calibrator, Trial
from treeserve.calibration.fit.candidates import WHOLE
from treeserve.calibration.fit.corrections import MIN_FIT_ROWS
from treeserve.calibration.fit.split import Split
from treeserve.calibration.marks import mark_rows
from treeserve.calibration.options import DEFAULT_MAX_ERROR
from treeserve.calibration.report.figures import Evaluation
from treeserve.calibration.report.measuring import measure
from treeserve.calibration.report.text import write_text
from treeserve_client.wire.errors import quote_first
from treeserve_client.wire.profile import Correction, Profile
from treeserve_client.wire.response import StateShape

# Less is lost in the noise of the timings.
_MIN_SPEED_UP = 1.1
_SOURCES = {"embedding": "the embedding alone", "both": "the model's scores and the embedding"}


@dataclass(frozen=True)
class Summary:
    calibrator: Calibrator
    split: Split
    profile: Profile
    trials: Sequence[Trial]
    confidence: float
    num_examples: int
    state_shape: StateShape | None = None

    def write(self) -> str:
        lines = [f"{f.name!r}: {self._describe_fit(f)}." for f in self.calibrator.fields]
        if self.num_examples:
            lines.insert(0, f"Rows left out because they are examples: {self.num_examples:,}")
        return "\n".join(
            [*lines, *self._describe_costs(), *self._describe_depths(), *self._describe_accuracy()]
        )

    def list_unseen_values(self) -> Iterator[str]:
        for field in list_fixed(self.calibrator.fields):
            labels = self._list_labels(field)
            seen = set().union(*labels)
            unseen = [key for index, key in enumerate(field.keys) if index not in seen]
            if unseen and len(labels) >= MIN_FIT_ROWS:
                yield (
                    f"{field.name!r}: {len(unseen):,} of its values have no label, so the profile"
                    f" will seldom answer them: {quote_first(unseen)}. Label some rows of each."
                )

    def _describe_accuracy(self) -> Iterator[str]:
        first = self._measure(self.trials[0])
        if self.split.held_out:
            yield "\nOn the held-out rows, by the fit that backs guarantees:"
            yield write_text(first)
            refit = self._measure(self.trials[1]).fields
            accuracies = ", ".join(f"{name!r} {own.accuracy:.1%}" for name, own in refit.items())
            yield (
                "\nOther requests use a fit on all the labels."
                f" Its accuracy, by cross-validation: {accuracies}."
            )
        elif first.fields:
            yield "\nNo row is held out, so the profile backs no guarantee. By cross-validation:"
            yield write_text(first)

    def _measure(self, trial: Trial) -> Evaluation:
        calibrator, fields = self.calibrator, self.calibrator.fields
        evaluation = measure(trial.marks, DEFAULT_MAX_ERROR, self.confidence)
        rows = {mark.row for marks in trial.marks.by_field.values() for mark in marks}
        answers = {n: calibrator.target.raw[n].to_answers(fields) for n in rows}
        raw_marks = mark_rows(fields, answers, calibrator.records, rows)
        raw = measure(raw_marks, DEFAULT_MAX_ERROR, self.confidence)
        for name, figures in evaluation.fields.items():
            figures.uncorrected_accuracy = raw.fields[name].accuracy
        if evaluation.decision and raw.decision:
            evaluation.decision.uncorrected_accuracy = raw.decision.accuracy
        return evaluation

    def _describe_fit(self, field: Field) -> str:
        if field.pointer:
            return "left as the model scores it, as each row has values of its own"
        stage = self.trials[-1].fit.target
        corrections = [stage.corrections[variable.id] for variable in field.variables]
        if len(self._list_labels(field)) >= MIN_FIT_ROWS:
            sources = sorted(set(map(_name_sources, corrections)))
            return f"fitted to its labels, from {', or '.join(sources)}"
        how = "left as the model scores it"
        if any(correction.method == "both" for correction in corrections):
            how = "learnt from its values' names and the model's answers"
        return f"too few labels to fit, so {how}"

    def _describe_costs(self) -> Iterator[str]:
        embedded, goal, plain = self.calibrator.embedded, self.calibrator.goal, self.trials[-1]
        if embedded and self.profile.embedder:
            is_in_a_fit = any(stage.uses_embedder for stage in self.profile.list_stages())
            when = "wherever it is used" if is_in_a_fit else "to keep a max_error"
            yield f"The profile needs the embedder {embedded.weights.model} {when}."
        if not plain.fit.target.uses_model:
            yield "The embedder suffices, so a request without a guarantee never runs the target."
        if not (goal and (first := goal.draft or embedded)):
            return
        who = "drafter" if goal.draft else "embedder"
        target_s = self.calibrator.target.seconds_per_row
        for trial, which in zip(
            reversed(self.trials), ["In a cascade", "With a guarantee"], strict=False
        ):
            speed_up = target_s / (first.seconds_per_row + trial.escalated * target_s)
            verdict = f"Expect about {speed_up:,.1f} times the target's speed."
            if speed_up < _MIN_SPEED_UP:
                verdict = f"Expect no speed-up ({speed_up:.2f} times the target's speed)."
            share = 1 - trial.escalated
            yield f"{which}, the {who} answers about {share:.0%} of the rows. {verdict}"
        if self.split.reserved:
            count = len(self.split.reserved)
            yield f"The agreement is proved on {count:,} rows that no fit has seen."
        else:
            yield "The agreement is estimated by cross-validation. Unlabelled rows could prove it."

    def _describe_depths(self) -> Iterator[str]:
        shape, depths = self.state_shape, self.trials[-1].depths
        if not (shape and shape.stops_early and depths):
            return
        yield "\nBy cross-validation, if the model stopped early:"
        yield "Layers         Work  Accuracy  Log loss"
        for num_layers, accuracy, log_loss, is_chosen in depths:
            name = "all, scores" if num_layers == WHOLE else f"{num_layers} of {shape.num_layers}"
            work, mark = min(1, num_layers / shape.num_layers), "  chosen" * is_chosen
            yield f"{name:<13}{work:>6.0%}{accuracy:>10.1%}{log_loss:>10.3f}{mark}"

    def _list_labels(self, field: Field) -> list[frozenset[int]]:
        labels = (self.calibrator.records[n].labels.by_field for n in self.calibrator.target.rows)
        return [own[field.name] for own in labels if field.name in own]


def _name_sources(correction: Correction) -> str:
    if correction.method != "states":
        return _SOURCES.get(correction.method, f"the model's scores ({correction.method})")
    used = {
        "the model's scores": correction.uses_scores,
        f"the state after layer {correction.layer}": correction.state,
        "the embedding": correction.embedding,
    }
    return " and ".join(name for name, is_used in used.items() if is_used) or "their frequencies"
