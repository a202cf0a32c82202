"""What `treeserve calibrate` says of the profile that it made."""

from collections.abc import Iterator, Sequence

import typer

from decision.schema.field import Field
from treeserve.calibration.calibrator import Calibrator, Trial
from treeserve.calibration.figures import Evaluation, evaluate
from treeserve.calibration.marks import mark_rows
from treeserve.calibration.report import print_evaluation
from treeserve.calibration.split import Split
from treeserve.learning.corrections import MIN_FIT_ROWS
from treeserve.terminal import warn
from treeserve_client.wire.errors import quote_first
from treeserve_client.wire.profile import Profile, Stage

# Less is lost in the noise of the timings.
_MIN_SPEED_UP = 1.1
_SOURCES = {"embedding": "the embedding alone", "both": "the model's scores and the embedding"}


def print_summary(
    calibrator: Calibrator,
    split: Split,
    profile: Profile,
    trials: Sequence[Trial],
    max_error: float,
    confidence: float,
) -> None:
    for field in calibrator.fields:
        typer.echo(f"{field.name!r}: {_describe_fit(calibrator, field, trials[-1].fit.target)}.")
    for line in _describe_costs(calibrator, split, profile, trials):
        typer.echo(line)
    for warning in _list_unseen_values(calibrator):
        warn(warning)

    evaluations = [_evaluate(calibrator, trial, max_error, confidence) for trial in trials]
    if split.held_out:
        typer.echo("\nOn the held-out rows, by the fit that backs guarantees:")
        print_evaluation(evaluations[0])
        accuracies = ", ".join(f"{n!r} {f.accuracy:.1%}" for n, f in evaluations[1].fields.items())
        typer.echo(
            "\nOther requests use a fit on all the labels."
            f" Its accuracy, by cross-validation: {accuracies}."
        )
    elif evaluations[0].fields:
        typer.echo("\nNo row is held out, so the profile backs no guarantee. By cross-validation:")
        print_evaluation(evaluations[0])


def _evaluate(
    calibrator: Calibrator, trial: Trial, max_error: float, confidence: float
) -> Evaluation:
    evaluation, fields = evaluate(trial.marks, max_error, confidence), calibrator.fields
    rows = {mark.row for marks in trial.marks.by_field.values() for mark in marks}
    answers = {n: calibrator.target.raw[n].to_answers(fields) for n in rows}
    raw = evaluate(mark_rows(fields, answers, calibrator.records, rows), max_error, confidence)
    for name, figures in evaluation.fields.items():
        figures.uncorrected_accuracy = raw.fields[name].accuracy
    if evaluation.decision and raw.decision:
        evaluation.decision.uncorrected_accuracy = raw.decision.accuracy
    return evaluation


def _describe_fit(calibrator: Calibrator, field: Field, stage: Stage) -> str:
    methods = sorted({stage.corrections[variable.id].method for variable in field.variables})
    if len(_list_labels(calibrator, field)) >= MIN_FIT_ROWS:
        sources = [_SOURCES.get(method, f"the model's scores ({method})") for method in methods]
        return f"fitted to its labels, from {', or '.join(sources)}"
    how = "left as the model scores it"
    if "both" in methods:
        how = "learnt from its values' names and the model's answers"
    return f"too few labels to fit, so {how}"


def _describe_costs(
    calibrator: Calibrator, split: Split, profile: Profile, trials: Sequence[Trial]
) -> Iterator[str]:
    embedded, goal, plain = calibrator.embedded, calibrator.goal, trials[-1]
    if embedded and profile.embedder:
        yield f"The profile needs the embedder {embedded.weights.model} wherever it is used."
    if not plain.fit.target.uses_model:
        yield "The embedder suffices, so a request without a guarantee never runs the target."
    if not (goal and (first := goal.draft or embedded)):
        return
    who = "drafter" if goal.draft else "embedder"
    target_s = calibrator.target.seconds_per_row
    for trial, which in zip(reversed(trials), ["In a cascade", "With a guarantee"], strict=False):
        speed_up = target_s / (first.seconds_per_row + trial.escalated * target_s)
        verdict = f"Expect about {speed_up:,.1f} times the target's speed."
        if speed_up < _MIN_SPEED_UP:
            verdict = f"Expect no speed-up ({speed_up:.2f} times the target's speed)."
        yield f"{which}, the {who} answers about {1 - trial.escalated:.0%} of the rows. {verdict}"
    if split.reserved:
        yield f"The agreement is proved on {len(split.reserved):,} rows that no fit has seen."
    else:
        yield "The agreement is estimated by cross-validation. Unlabelled rows could prove it."


def _list_unseen_values(calibrator: Calibrator) -> Iterator[str]:
    for field in calibrator.fields:
        labels = _list_labels(calibrator, field)
        seen = set().union(*labels)
        unseen = [key for index, key in enumerate(field.keys) if index not in seen]
        if unseen and len(labels) >= MIN_FIT_ROWS:
            yield (
                f"{field.name!r}: {len(unseen):,} of its values have no label, so the profile will"
                f" seldom answer them: {quote_first(unseen)}. Label some rows of each."
            )


def _list_labels(calibrator: Calibrator, field: Field) -> list[frozenset[int]]:
    labels = (calibrator.records[n].labels.by_field for n in calibrator.target.rows)
    return [own[field.name] for own in labels if field.name in own]
