"""Seeded simulations of whole profiles. A large population gives each one's true risk."""

from functools import cache
from statistics import fmean

import numpy as np
import pytest
from scipy.special import softmax

from decision.answers.fields import VariableScores
from decision.calibration.correction import centre, unpack
from decision.calibration.thresholds import find_answer_floor, find_set_floor
from decision.schema.parse import parse_schema
from tests.support.calibration import UNLABELLED, make_records, make_setup, run_calibrator
from treeserve.calibration.fit.calibrator import Calibrator, CascadeGoal
from treeserve.calibration.rows.labels import Labels
from treeserve.calibration.scoring.scores import Embedded, Scored
from treeserve_client.wire.profile import Weights

SCHEMA = {"team": {"choices": ["a", "b", "c"]}}
WEIGHTS, WIDTH = Weights(model="made up", revision="1"), 12
NUM_TRIALS, NUM_ROWS = 40, 400
MAX_ERROR, COVERAGE, AGREEMENT, CONFIDENCE = 0.1, 0.9, 0.9, 0.8
# Two standard errors over the risk that the confidence allows.
MAX_BROKEN = 0.2 + 2 * (0.2 * 0.8 / NUM_TRIALS) ** 0.5


def draw(seed, size):
    """Labels, and what a model and an embedder make of each row. Neither is good alone."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=size)
    probabilities = softmax(3 * (1.2 * np.eye(3)[labels] + rng.standard_normal((size, 3))), axis=1)
    vectors = 1.5 * np.eye(WIDTH)[labels] + rng.standard_normal((size, WIDTH))
    return labels, probabilities, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


TRUTHS, PROBABILITIES, VECTORS = draw(NUM_TRIALS, 20_000)


@cache
def make_profile(seed, is_labelled=True, marks_suggestions=None):
    """With `marks_suggestions`, half of the rows were chosen because they are easy."""
    labels, probabilities, vectors = draw(seed, NUM_ROWS)
    suggested = range(0 if marks_suggestions is None else NUM_ROWS // 2)
    for n in suggested:
        labels[n] = np.argmax(centre(probabilities[n]) + 12 * vectors[n, :3])
    known = [Labels({"team": frozenset([n])}, True) if is_labelled else UNLABELLED for n in labels]
    rows = [{"team": VariableScores(own.tolist(), None, 0)} for own in probabilities]
    calibrator = Calibrator(
        parse_schema(SCHEMA),
        make_setup(SCHEMA),
        make_records(known, suggested if marks_suggestions else ()),
        Scored(WEIGHTS, dict(enumerate(rows))),
        Embedded(
            WEIGHTS, WIDTH, dict(enumerate(vectors)), dict(zip("abc", np.eye(WIDTH), strict=False))
        ),
        None if suggested else CascadeGoal(AGREEMENT, CONFIDENCE),
    )
    return run_calibrator(calibrator, 0.5)[0]


def predict(stage):
    """The population's probabilities, by the formula that the profile's format states."""
    own, x = stage.corrections["team"], centre(PROBABILITIES)
    logits = own.scale * x + own.bias + (x @ np.array(own.matrix) if own.matrix else 0)
    head = VECTORS @ unpack(own.embedding).reshape(WIDTH, 3) if own.embedding else 0
    return softmax(logits + head, axis=1)


def cascade(fit, shift=0.0):
    first = predict(fit.cascade)
    is_kept = first.max(1, keepdims=True) > fit.cascade.threshold + shift
    return np.where(is_kept, first, predict(fit.target))


def is_error_broken(answers, holdout, shift=0.0):
    outcomes = holdout.fields["team"]
    floor = find_answer_floor(
        outcomes.probabilities, outcomes.are_right, MAX_ERROR, CONFIDENCE, outcomes.forecast
    )
    are_wrong = (answers.argmax(1) != TRUTHS)[answers.max(1) > floor + shift]
    return are_wrong.sum() > MAX_ERROR * len(are_wrong)


def simulate(is_broken, **keys):
    return fmean(is_broken(make_profile(seed, **keys)) for seed in range(NUM_TRIALS))


@pytest.mark.parametrize(("shift", "holds"), [(0, True), (-0.15, False)])
def test_the_error_holds_with_the_embedding_and_not_with_a_lower_floor(shift, holds):
    broken = simulate(lambda p: is_error_broken(predict(p.target), p.target.holdout, shift))
    assert (broken <= MAX_BROKEN) == holds


def test_the_error_holds_for_the_whole_cascade_and_not_by_the_targets_own_outcomes():
    assert simulate(lambda p: is_error_broken(cascade(p), p.cascade.holdout)) <= MAX_BROKEN
    assert simulate(lambda p: is_error_broken(cascade(p), p.target.holdout)) > MAX_BROKEN


def test_each_stage_forecasts_the_errors_of_its_own_answers_from_random_rows():
    def miss(stage, answers):
        return stage.holdout.fields["team"].forecast[-1] - np.mean(answers.argmax(1) != TRUTHS)

    for marks in (None, True):
        missed = simulate(lambda p: miss(p.target, predict(p.target)), marks_suggestions=marks)
        assert abs(missed) < 0.02
    assert abs(simulate(lambda p: miss(p.cascade, cascade(p)))) < 0.02


def test_sets_cover_for_the_whole_cascade_and_not_by_the_targets_own_outcomes():
    def cover(profile, stage):
        floor = find_set_floor(stage.holdout.fields["team"].truths, COVERAGE)
        return np.mean(cascade(profile)[np.arange(len(TRUTHS)), TRUTHS] >= floor)

    assert simulate(lambda p: cover(p, p.cascade)) == pytest.approx(COVERAGE, abs=0.008)
    assert simulate(lambda p: cover(p, p.target)) < COVERAGE - 0.008


@pytest.mark.parametrize("is_labelled", [True, False], ids=["cross-validated", "proved"])
@pytest.mark.parametrize("has_guarantee", [True, False])
@pytest.mark.parametrize(("shift", "holds"), [(0, True), (-0.1, False)])
def test_the_agreement_holds_and_not_with_a_lower_threshold(
    is_labelled, has_guarantee, shift, holds
):
    def is_broken(profile):
        fit = profile.select_fit(has_guarantee)
        return np.mean(cascade(fit, shift).argmax(1) == predict(fit.target).argmax(1)) < AGREEMENT

    assert (simulate(is_broken, is_labelled=is_labelled) <= MAX_BROKEN) == holds


@pytest.mark.parametrize("are_marked", [True, False])
def test_chosen_rows_break_the_error_unless_they_are_marked(are_marked):
    def is_broken(profile):
        return is_error_broken(predict(profile.target), profile.target.holdout)

    assert (simulate(is_broken, marks_suggestions=are_marked) <= MAX_BROKEN) == are_marked
