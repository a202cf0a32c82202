"""Thresholds that keep a promise on new rows, if those are drawn as the held-out rows were."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, bdtrin

ANSWER_ALL, ANSWER_NONE = -1.0, 1.0
# Each search begins where this many errors are allowed. One that began with none alone would end
# at the first unlucky row.
_FIRST_ERRORS: tuple[int, ...] = (0, 4, 16, 64, 256, 1024)
_FORECAST_POINTS = 20


def count_rows_for_coverage(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


def count_rows_for_error(max_error: float, confidence: float) -> int:
    """If every one of them is right."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-max_error))


def find_set_floor(truths: Sequence[float], coverage: float) -> float:
    """Split conformal prediction: the truth is at least this likely that often."""
    rank = math.floor(round((len(truths) + 1) * (1 - coverage), 9))
    return sorted(truths)[min(rank, len(truths)) - 1] if rank and truths else 0.0


def forecast_errors(probabilities: Sequence[float], are_right: Sequence[bool]) -> list[float]:
    """The error that new rows should have: the surest twentieth, the surest two, and so on."""
    num_errors = _count_errors(np.argsort(probabilities)[::-1], are_right)
    counts = np.ceil(_list_shares(_FORECAST_POINTS) * len(are_right)).astype(int)
    # Laplace's rule, as a few rows without an error promise little.
    return [round(float(rate), 4) for rate in (num_errors[counts] + 1) / (counts + 2)]


def find_answer_floor(
    probabilities: Sequence[float],
    are_right: Sequence[bool],
    max_error: float,
    confidence: float,
    forecast: Sequence[float] = (),
) -> float:
    """Answers likelier than this err at most `max_error` of the time, with that confidence.

    Exact binomial tests run down the rows, surest first, and stop at the first that fails, so they
    share one risk. A `forecast` from other rows says where to begin. Without one, several such
    searches divide the risk.
    """
    order = np.argsort(probabilities)[::-1]
    doubts = -np.array(probabilities)[order]
    num_errors = _count_errors(order, are_right)
    num_searches = 1 if forecast else _count_searches(len(order), max_error, confidence)
    risk = (1 - confidence) / num_searches

    # The fewest rows at which 0, 1, 2... errors would pass, and then all of them.
    sizes = np.ceil(bdtrin(np.arange(int(max_error * len(order)) + 1), risk, max_error))
    floors = np.append(-doubts[sizes[sizes < len(order)].astype(int)], ANSWER_ALL)
    counts = np.searchsorted(doubts, -floors)
    passes = bdtr(num_errors[counts], counts, max_error) <= risk
    starts = _FIRST_ERRORS[:num_searches]
    if forecast:
        starts = (_choose_start(sizes, len(order), forecast),)
    # Ties can leave a floor with too few rows above it to pass, so a search begins below those.
    searches = [counts >= sizes[start] for start in starts if start < len(sizes)]
    passed = [floors[own][np.logical_and.accumulate(passes[own])] for own in searches]
    return float(np.concatenate(passed).min(initial=ANSWER_NONE))


def find_cascade_floor(
    probabilities: Sequence[float], agree: Sequence[bool], agreement: float, confidence: float
) -> float:
    """If the draft answers above this and the target otherwise, that share equals the target's."""
    differing = np.sort(np.array(probabilities)[~np.array(agree, bool)])[::-1]
    chances = bdtr(np.arange(len(differing) + 1), len(agree), 1 - agreement)
    num_allowed = int(np.sum(chances <= 1 - confidence)) - 1
    return float(np.append(differing, 0)[num_allowed]) if num_allowed >= 0 else ANSWER_NONE


def _count_searches(num_rows: int, max_error: float, confidence: float) -> int:
    """A search that begins near the last row would take risk from the others for nothing."""
    needed = bdtrin(_FIRST_ERRORS, 1 - confidence, max_error)
    return max(1, int(np.sum(2 * needed <= num_rows)))


def _choose_start(sizes: np.ndarray, num_rows: int, forecast: Sequence[float]) -> int:
    """The errors allowed by the test that is likeliest to pass."""
    sizes = sizes[sizes <= num_rows].astype(int)
    rates = np.interp(sizes, _list_shares(len(forecast)) * num_rows, forecast)
    chances_to_pass = bdtr(np.arange(len(sizes)), sizes, rates)
    return int(chances_to_pass.argmax()) if len(sizes) else 0


def _count_errors(order: np.ndarray, are_right: Sequence[bool]) -> np.ndarray:
    """Among the first 0, 1, 2... rows of `order`."""
    return np.cumsum([0, *~np.array(are_right, bool)[order]])


def _list_shares(count: int) -> np.ndarray:
    return np.arange(1, count + 1) / count
