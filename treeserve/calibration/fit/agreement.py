"""The threshold at which a cascade keeps its agreement with the target."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr

from decision.calibration.thresholds import ANSWER_NONE


def find_cascade_floor(
    probabilities: Sequence[float], agree: Sequence[bool], agreement: float, confidence: float
) -> float:
    """If the draft answers above this and the target otherwise, that share equals the target's."""
    differing = np.sort(np.array(probabilities)[~np.array(agree, bool)])[::-1]
    chances = bdtr(np.arange(len(differing) + 1), len(agree), 1 - agreement)
    num_allowed = int(np.sum(chances <= 1 - confidence)) - 1
    return float(np.append(differing, 0)[num_allowed]) if num_allowed >= 0 else ANSWER_NONE
