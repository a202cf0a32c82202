"""From made-up scores and embeddings, through a profile, to the answers on new rows."""

from statistics import fmean

import pytest

from decision.answers.fields import is_sure, make_even_scores
from decision.reporter import Reporter
from decision.scoring.scores import ContextScores
from tests.support.calibration import (
    FIELDS,
    SCHEMA,
    UNLABELLED,
    calibrate,
    draw_labels,
    embed,
    make_records,
    score,
)
from treeserve.calibration.fit.calibrator import CascadeGoal
from treeserve.calibration.fit.split import Split
from treeserve.calibration.marks import Marks
from treeserve.calibration.report import measuring
from treeserve.calibration.rows.labels import Labels
from treeserve.files.table import FileError
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import ResultUsage

LABELS, NEW_LABELS = draw_labels(2000, 0), draw_labels(3000, 1)
SCORED, NEW_SCORED = score(LABELS, 0), score(NEW_LABELS, 1)
NEW_EMBEDDED = embed(NEW_LABELS, 1)


@pytest.fixture(scope="module")
def profile():
    return calibrate(LABELS, SCORED)[0]


def answer(scored=NEW_SCORED, role="target", embedded=NEW_EMBEDDED, **keys):
    request = DecisionRequest(contexts=[""], schema=SCHEMA, **keys)
    reporter = Reporter(request, FIELDS, role, scored.weights, "", is_cascaded=request.is_cascade)
    usage, even = ResultUsage(context_tokens=0, scored_rows=0), make_even_scores(FIELDS)
    return [
        reporter.report(
            ContextScores(even if role == "embedder" else row, {}, usage, None),
            embedded.vectors[n] if request.uses_embedder else None,
        )
        for n, row in scored.rows.items()
    ]


def measure(results):
    marks = Marks(FIELDS)
    for result, labels in zip(results, NEW_LABELS, strict=True):
        marks.add(result.fields, labels)
    return measuring.measure(marks, 0.05, 0.95)


def test_only_labels_remove_a_bias_and_the_undue_sureness(profile):
    unlabelled, _ = calibrate([UNLABELLED] * len(LABELS), SCORED)
    plain, unchanged, fitted = (
        measure(answer(calibration=own)).fields for own in (None, unlabelled, profile)
    )
    for name in SCHEMA:
        assert unchanged[name].accuracy == plain[name].accuracy
        assert fitted[name].accuracy > plain[name].accuracy + 0.1
        assert fitted[name].calibration_error < 0.03 < plain[name].calibration_error


def test_each_field_keeps_both_promises_on_new_rows(profile):
    evaluation = measure(answer(calibration=profile, coverage=0.97, max_error=0.05))
    for figures in evaluation.fields.values():
        assert figures.coverage >= 0.97 - 0.015
        assert figures.set_size < 1.6
        assert figures.answered_error <= 0.05
        assert figures.answered >= 0.8 * figures.automatable_in_hindsight > 0


def test_the_whole_decision_keeps_its_error_only_if_asked_to(profile):
    keys = {"calibration": profile, "max_error": 0.05}
    results = answer(**keys, error_scope="decision")
    assert all(len({f.abstain for f in result.fields.values()}) == 1 for result in results)
    whole = measure(results).decision
    assert whole.answered_error <= 0.05 < measure(answer(**keys)).decision.answered_error
    assert whole.answered >= 0.4 * whole.automatable_in_hindsight > 0


@pytest.mark.parametrize(
    ("model_skill", "embedder_skill", "method"),
    [(2, 0, "model"), (0, 2, "embedding"), (2, 2, "both")],
)
def test_cross_validation_chooses_the_source_that_knows(model_skill, embedder_skill, method):
    labels = LABELS[:400]
    scored, embedded = score(labels, 0, model_skill), embed(labels, 0, embedder_skill)
    profile, _ = calibrate(labels, scored, embedded)
    found = profile.refit.target.corrections["team"].method
    assert (found if found in ("embedding", "both") else "model") == method

    new = {
        "scored": score(NEW_LABELS, 1, model_skill),
        "embedded": embed(NEW_LABELS, 1, embedder_skill),
    }
    blind = calibrate(labels, score(labels, 0, 0), embedded)[0]
    ours, *alone = (
        measure(answer(**new, calibration=own)).fields["team"].accuracy
        for own in (profile, blind, calibrate(labels, scored)[0])
    )
    assert ours > max(alone) + (0.05 if method == "both" else -0.01)


def test_only_a_request_with_no_guarantee_gets_the_fit_on_all_labels():
    labels = LABELS[:150]
    profile, _ = calibrate(labels, score(labels, 0), embed(labels, 0), held_out=0.9)
    plain, guaranteed = (answer(calibration=profile, **keys) for keys in ({}, {"coverage": 0.9}))
    assert measure(plain).decision.accuracy > measure(guaranteed).decision.accuracy + 0.03
    without_refit = answer(calibration=profile.model_copy(update={"refit": None}))
    assert [r.decision for r in guaranteed] == [r.decision for r in without_refit]


@pytest.mark.parametrize("role", ["draft", "embedder"])
@pytest.mark.parametrize("promise", [{}, {"max_error": 0.05, "error_scope": "decision"}], ids=len)
def test_a_cascade_keeps_its_agreement_and_its_error(role, promise):
    is_draft = role == "draft"
    goal = CascadeGoal(0.9, 0.95, score(LABELS, 2, name="draft") if is_draft else None)
    profile, trials = calibrate(LABELS, SCORED, None if is_draft else embed(LABELS, 0), goal)
    keys = {"calibration": profile, "cascade": True} | promise
    threshold = profile.select_fit(bool(promise)).cascade.threshold
    firsts, targets = answer(score(NEW_LABELS, 3, name="draft"), role, **keys), answer(**keys)
    pairs = list(zip(firsts, targets, strict=True))
    results = [first if is_sure(first.fields, threshold) else target for first, target in pairs]
    assert fmean(a.decision == b.decision for a, b in zip(results, targets, strict=True)) >= 0.9
    escalated = trials[0 if promise else 1].escalated
    assert fmean(r.answered_by == "target" for r in results) == pytest.approx(escalated, abs=0.06)
    assert escalated < 0.8
    assert not promise or measure(results).decision.answered_error <= 0.05


def test_nothing_that_backs_a_guarantee_has_seen_a_held_out_row():
    labels, others = LABELS[:120], LABELS[120:240]
    held_out = Split(make_records(labels), len(FIELDS), 0.5).held_out
    changed = [others[n] if n in held_out else own for n, own in enumerate(labels)]
    first, second = (
        calibrate(own, score(own, 0), embed(own, 0), CascadeGoal(0.8, 0.95))[0]
        for own in (labels, changed)
    )
    for a, b in [(first.target, second.target), (first.cascade, second.cascade)]:
        assert a.corrections == b.corrections
        assert a.holdout != b.holdout
    assert first.cascade.threshold == second.cascade.threshold
    assert first.refit.target.corrections != second.refit.target.corrections


def test_suggested_and_unlabelled_rows_are_fitted_and_leave_the_held_out_rows_alone():
    drawn = Split(make_records(LABELS[:50]), 3, 0.4)
    split = Split(make_records([*LABELS[:90], *[UNLABELLED] * 30], range(50, 90)), 3, 0.4)
    assert split.held_out == drawn.held_out
    assert len(split.held_out) == 20
    assert set(split.fitted) == set(range(120)) - set(split.held_out)


def test_a_value_with_no_label_is_still_found_by_its_name():
    legal = frozenset([3])
    labels = [own for own in LABELS[:60] if own.by_field["team"] != legal]
    profile, _ = calibrate(labels, score(labels, 0, 0), embed(labels, 0, 4))
    results = answer(score(NEW_LABELS, 1, 0), embedded=embed(NEW_LABELS, 1, 4), calibration=profile)
    pairs = zip(results, NEW_LABELS, strict=True)
    assert (
        fmean(r.decision["team"] == "legal" for r, own in pairs if own.by_field["team"] == legal)
        > 0.3
    )


def test_labels_that_are_all_alike_still_fit():
    labels = [Labels(LABELS[0].by_field, True)] * 30
    profile, _ = calibrate(labels, score(labels, 0), embed(labels, 0))
    [result, *_] = answer(score(labels, 1), embedded=embed(labels, 1), calibration=profile)
    assert result.decision["team"] == FIELDS[0].values[min(labels[0].by_field["team"])]


def test_too_few_rows_are_said():
    with pytest.raises(FileError, match="has 19 usable rows; calibration needs 20"):
        calibrate(LABELS[:19], score(LABELS[:19], 0))
    with pytest.raises(FileError, match=r"an agreement of 0\.95 needs 59"):
        calibrate([UNLABELLED] * 40, score(LABELS[:40], 0), goal=CascadeGoal(0.95, 0.95, SCORED))
