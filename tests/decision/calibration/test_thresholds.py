"""Seeded simulations. A row is right with exactly its probability, so true risks are known."""

from statistics import fmean

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from decision.calibration.thresholds import (
    ANSWER_ALL,
    ANSWER_NONE,
    count_rows_for_coverage,
    count_rows_for_error,
    find_answer_floor,
    find_set_floor,
    forecast_errors,
)

NUM_TRIALS, MAX_ERROR, CONFIDENCE, COVERAGE = 400, 0.05, 0.95, 0.9
# Two standard errors over the risk that the confidence allows.
MAX_BROKEN = 0.05 + 2 * (0.05 * 0.95 / NUM_TRIALS) ** 0.5
SHARES = st.floats(1e-6, 1 - 1e-6)


def draw_sureness(rng, size, decimals=9):
    return rng.beta(4, 0.7, size).round(decimals)


def draw_outcomes(rng, size, decimals=9, noise=0):
    sureness = draw_sureness(rng, size, decimals)
    return sureness, rng.random(size) < sureness * (1 - noise)


def simulate_abstention(find_floor, num_rows, decimals=9, noise=0):
    """How often the promise was broken, and the share answered over the best that there is.

    `noise` is the share of labels that are wrong.
    """
    rng = np.random.default_rng(0)
    population = np.sort(draw_sureness(rng, 50_000, decimals))[::-1]
    risks = np.cumsum(1 - population * (1 - noise)) / np.arange(1, len(population) + 1)
    counts = []
    for _ in range(NUM_TRIALS):
        floor = find_floor(*draw_outcomes(rng, num_rows, decimals, noise), MAX_ERROR, CONFIDENCE)
        counts.append(np.sum(population > floor))
    broken = fmean(count > 0 and risks[count - 1] > MAX_ERROR for count in counts)
    return broken, fmean(counts) / np.sum(risks <= MAX_ERROR)


@pytest.mark.parametrize(
    ("num_rows", "decimals", "least_of_best"), [(300, 9, 0.3), (2000, 9, 0.75), (2000, 2, 0.75)]
)
def test_answers_keep_the_error_and_near_the_best_share_as_rows_grow(
    num_rows, decimals, least_of_best
):
    broken, of_best = simulate_abstention(find_answer_floor, num_rows, decimals)
    assert broken <= MAX_BROKEN
    assert of_best >= least_of_best


@pytest.mark.parametrize(("num_rows", "noise"), [(400, 0), (1000, 0), (1000, 0.01)])
def test_a_forecast_answers_more_and_keeps_the_error(num_rows, noise):
    rng = np.random.default_rng(1)

    def find_floor(*keys):
        fitted = draw_outcomes(rng, num_rows * 3 // 2, noise=noise)
        return find_answer_floor(*keys, forecast_errors(*fitted))

    broken, of_best = simulate_abstention(find_floor, num_rows, noise=noise)
    assert broken <= MAX_BROKEN
    assert of_best > 1.05 * simulate_abstention(find_answer_floor, num_rows, noise=noise)[1]


@pytest.mark.parametrize("forecast", [[0], [1], [0.5, 0.001, 0.5], [0.04] * 20])
def test_a_false_forecast_does_not_break_the_promise(forecast):
    broken, _ = simulate_abstention(lambda *keys: find_answer_floor(*keys, forecast), 1000)
    assert broken <= MAX_BROKEN


def test_a_slightly_lower_floor_would_break_the_promise():
    assert simulate_abstention(lambda *keys: find_answer_floor(*keys) - 0.05, 2000)[0] > MAX_BROKEN


@given(st.integers(0, 400), SHARES, SHARES, st.lists(st.floats(0, 1), max_size=3))
@example(80, 0.1, 0.001, [])
def test_any_error_and_confidence_give_a_floor_that_a_row_has(
    num_rows, max_error, confidence, forecast
):
    sureness, are_right = draw_outcomes(np.random.default_rng(0), num_rows)
    floor = find_answer_floor(sureness, are_right, max_error, confidence, forecast)
    assert floor in (ANSWER_ALL, ANSWER_NONE, *sureness)


def test_a_model_that_is_sure_and_wrong_is_not_believed():
    rng = np.random.default_rng(0)
    floors = [
        find_answer_floor(draw_sureness(rng, 1000), rng.random(1000) > 0.06, MAX_ERROR, CONFIDENCE)
        for _ in range(NUM_TRIALS)
    ]
    assert fmean(floor != ANSWER_NONE for floor in floors) <= MAX_BROKEN


@pytest.mark.parametrize("forecast", [[], [0.01]])
def test_the_stated_number_of_right_rows_is_just_enough(forecast):
    assert count_rows_for_error(MAX_ERROR, CONFIDENCE) == 59
    for num_rows, floor in [(0, ANSWER_NONE), (58, ANSWER_NONE), (59, ANSWER_ALL)]:
        sureness = np.linspace(0.5, 0.9, num_rows)
        assert (
            find_answer_floor(sureness, [True] * num_rows, MAX_ERROR, CONFIDENCE, forecast) == floor
        )


def simulate_sets(find_floor, num_rows):
    """The mean coverage, and the mean size over the least that covers as often."""
    rng = np.random.default_rng(0)
    population = rng.dirichlet([0.15] * 10, 5000)
    ranked = np.sort(population.ravel())[::-1]
    coverages = np.cumsum(ranked) / len(population)
    counts = []
    for _ in range(NUM_TRIALS):
        rows = rng.dirichlet([0.15] * 10, num_rows)
        truths = rows[rng.multinomial(1, rows).astype(bool)]
        counts.append(np.sum(ranked >= find_floor(truths.tolist(), COVERAGE)))
    return coverages[np.array(counts) - 1].mean(), fmean(counts) / np.sum(coverages <= COVERAGE)


@pytest.mark.parametrize(("num_rows", "most_of_best"), [(19, 1.25), (300, 1.05)])
def test_sets_cover_the_truth_and_are_nearly_as_small_as_can_be(num_rows, most_of_best):
    coverage, of_best = simulate_sets(find_set_floor, num_rows)
    assert coverage == pytest.approx(COVERAGE, abs=0.01)
    assert of_best <= most_of_best


def test_sets_cover_where_a_plain_quantile_falls_short():
    plain, _ = simulate_sets(lambda truths, coverage: np.quantile(truths, 1 - coverage), 19)
    assert plain < COVERAGE - 0.01 < simulate_sets(find_set_floor, 19)[0]


def test_sets_hold_every_value_until_there_are_rows_enough():
    assert count_rows_for_coverage(COVERAGE) == 9
    assert [find_set_floor([0.5] * size, COVERAGE) for size in (0, 8, 9)] == [0, 0, 0.5]
