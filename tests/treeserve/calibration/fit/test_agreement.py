from statistics import fmean

import numpy as np

from decision.calibration.thresholds import find_cascade_floor
from tests.decision.calibration.test_thresholds import (
    CONFIDENCE,
    MAX_BROKEN,
    NUM_TRIALS,
    draw_sureness,
)


def test_a_cascade_keeps_its_agreement_and_leaves_the_draft_nearly_all_that_it_can():
    rng = np.random.default_rng(0)
    population = np.sort(draw_sureness(rng, 50_000))[::-1]
    agreements = 1 - np.cumsum(1 - population) / len(population)
    counts = []
    for _ in range(NUM_TRIALS):
        sureness = draw_sureness(rng, 1000)
        floor = find_cascade_floor(sureness, rng.random(1000) < sureness, 0.95, CONFIDENCE)
        counts.append(np.sum(population > floor))
    assert fmean(agreements[count - 1] < 0.95 for count in counts) <= MAX_BROKEN
    assert fmean(counts) >= 0.85 * np.sum(agreements >= 0.95)
