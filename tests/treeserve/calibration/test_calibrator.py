"""From a made-up model's scores, through a profile, to the answers on new rows."""

from statistics import fmean

import numpy as np
import pytest
from scipy.special import softmax

from decision import DecisionRequest
from decision.answers.fields import weigh_decision
from decision.answers.reporter import Reporter
from decision.response import ResultUsage
from decision.scoring.scores import ContextScores
from tests.support.calibration import FIELDS, SCHEMA, UNLABELLED, draw_labels, make_profile, score
from tests.support.scorer import make_model
from treeserve.calibration.calibrator import Calibrator
from treeserve.calibration.figures import evaluate
from treeserve.calibration.fit import fit_correction
from treeserve.calibration.labels import Labels
from treeserve.calibration.marks import Marks
from treeserve.files.table import FileError

LABELS, NEW_LABELS = draw_labels(2000, 0), draw_labels(3000, 1)
SCORED, NEW_SCORED = score(LABELS, 0), score(NEW_LABELS, 1)


@pytest.fixture(scope="module")
def calibrator():
    return Calibrator(FIELDS, SCORED, LABELS, 0.5)


def answer(scored=NEW_SCORED, role="target", **keys):
    request = DecisionRequest(contexts=[""], schema=SCHEMA, **keys)
    model = make_model(scored.weights.model)
    reporter = Reporter(request, FIELDS, model, role, is_cascaded=request.is_cascade)
    usage = ResultUsage(context_tokens=0, scored_rows=0)
    return [reporter.report(ContextScores(row, {}, usage, None)) for row in scored.rows.values()]


def measure(results):
    marks = Marks(FIELDS)
    for result, labels in zip(results, NEW_LABELS, strict=True):
        marks.add(result.fields, labels)
    return evaluate(marks, 0.05, 0.95)


def test_unlabelled_rows_remove_a_bias_and_labels_the_undue_sureness(calibrator):
    unlabelled = Calibrator(FIELDS, SCORED, [UNLABELLED] * len(LABELS), 0.5).stage
    plain, evened, fitted = (
        measure(answer(calibration=stage and make_profile(stage))).fields
        for stage in (None, unlabelled, calibrator.stage)
    )
    assert {c.method for c in unlabelled.corrections.values()} == {"label bias"}
    assert evened["team"].accuracy > plain["team"].accuracy + 0.02
    for name in SCHEMA:
        assert fitted[name].accuracy > plain[name].accuracy + 0.1
        assert fitted[name].calibration_error < 0.03 < plain[name].calibration_error


def test_each_field_keeps_both_promises_on_new_rows(calibrator):
    profile = make_profile(calibrator.stage)
    evaluation = measure(answer(calibration=profile, coverage=0.97, max_error=0.05))
    for figures in evaluation.fields.values():
        assert figures.coverage >= 0.97 - 0.015
        assert figures.set_size < 1.6
        assert figures.answered_error <= 0.05
        assert figures.answered >= 0.8 * figures.automatable_in_hindsight > 0


def test_the_whole_decision_keeps_its_error_only_if_asked_to(calibrator):
    keys = {"calibration": make_profile(calibrator.stage), "max_error": 0.05}
    results = answer(**keys, error_scope="decision")
    assert all(len({f.abstain for f in result.fields.values()}) == 1 for result in results)
    whole = measure(results).decision
    assert whole.answered_error <= 0.05 < measure(answer(**keys)).decision.answered_error
    assert whole.answered >= 0.5 * whole.automatable_in_hindsight > 0


def test_a_cascade_keeps_its_agreement_and_its_error(calibrator):
    cascade, share = calibrator.calibrate_cascade(score(LABELS, 2, name="draft"), 0.9, 0.95)
    keys = {"calibration": make_profile(calibrator.stage, cascade), "cascade": True}
    keys |= {"max_error": 0.05, "error_scope": "decision"}
    targets = answer(**keys)
    drafts = answer(score(NEW_LABELS, 3, name="draft"), "draft", **keys)
    results = [
        draft if weigh_decision(draft.fields) > cascade.threshold else target
        for draft, target in zip(drafts, targets, strict=True)
    ]
    assert fmean(a.decision == b.decision for a, b in zip(results, targets, strict=True)) >= 0.9
    assert fmean(r.answered_by == "draft" for r in results) == pytest.approx(share, abs=0.06)
    assert share > 0.2
    assert measure(results).decision.answered_error <= 0.05


def test_no_fit_sees_a_held_out_row():
    labels = draw_labels(40, 5)
    stage = Calibrator(FIELDS, score(LABELS[:40], 0), labels, 0.5).stage
    changed = []
    for n in range(0, 40, 4):
        urgent = frozenset({0, 1}) - labels[n].by_field["urgent"]
        edited = [*labels[:n], Labels(labels[n].by_field | {"urgent": urgent}, True)]
        other = Calibrator(FIELDS, score(LABELS[:40], 0), edited + labels[n + 1 :], 0.5).stage
        changed.append(other.corrections != stage.corrections)
        assert changed[-1] or other.holdout != stage.holdout
    assert 0 < sum(changed) < len(changed)


def test_too_few_rows_are_said():
    with pytest.raises(FileError, match="has 19 usable rows; calibration needs 20"):
        Calibrator(FIELDS, score(LABELS[:19], 0), LABELS, 0.4)
    few = Calibrator(FIELDS, score(LABELS[:40], 0), [UNLABELLED] * 40, 0.4)
    with pytest.raises(FileError, match=r"an agreement of 0\.95 needs 118"):
        few.calibrate_cascade(SCORED, 0.95, 0.95)


@pytest.mark.parametrize(
    ("distort", "allow_matrix", "methods"),
    [
        (lambda logits: 3 * logits, True, {"temperature", "bias"}),
        (lambda logits: logits + np.array([3, 0, 0, -1]), True, {"bias"}),
        (lambda logits: logits[:, [1, 0, 2, 3]], True, {"matrix"}),
        (lambda logits: logits[:, [1, 0, 2, 3]], False, {"temperature", "bias"}),
    ],
)
def test_cross_validation_finds_the_form_of_the_fault(distort, allow_matrix, methods):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((600, 4))
    labels = rng.multinomial(1, softmax(logits, axis=1)).argmax(1)
    assert fit_correction(softmax(distort(logits), axis=1), labels, allow_matrix).method in methods


@pytest.mark.parametrize("row", [[1, 0, 0], [1 / 3] * 3])
def test_rows_that_are_all_alike_still_fit(row):
    correction = fit_correction(np.array([row] * 12), np.full(12, 2), allow_matrix=True)
    assert np.isfinite([correction.scale, *correction.bias]).all()
