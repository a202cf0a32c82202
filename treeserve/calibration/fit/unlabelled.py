"""What can be learnt with no labels, however common each value is.

A model that leans to a value scores much like one that is right about a common value, so its
scores alone justify no correction. The embedding is a second witness, which can be checked
against the model's answers. The constants were chosen on simulations and on training rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from treeserve.calibration.fit.heads import fit_guesses, point_at_names
from treeserve.calibration.fit.linear import Expert, Inputs, Linear, deviate, measure_spread
from treeserve.calibration.fit.names import Names

_STANDARD_ERRORS = 2
# Two witnesses that are misled by the same words agree about this much.
_SHARED_ERROR = 0.5
# A model that is less sure may still be right, so it is heard as if its logits spread this much.
_MIN_SPREAD = 2
# A guess only teaches the head, so it can afford to lean on the names.
_BOLDNESS = 2


class _Witness(NamedTuple):
    """Scores of which the true value's is `separation` standard deviations above its background."""

    separation: float
    """A lower bound."""
    background: np.ndarray
    """Each value's mean score where it is not the answer."""
    noise: float


def add_embedding(names: Names, inputs: Inputs) -> Expert | None:
    """The model's logits, plus the log-likelihood ratios of a head that is fitted to guesses.

    None unless the names clearly agree with the model, as in a task that an embedder can do.
    """
    model, size = inputs.logprobs, inputs.logprobs.shape[1]
    answers = np.eye(size)[model.argmax(1)]
    nearness = inputs.vectors @ point_at_names(names, size)
    by_name = _examine(nearness, answers)
    if by_name.separation <= _SHARED_ERROR:
        return None

    sharpness = max(1, _MIN_SPREAD / measure_spread(model))
    # The model's errors shrink a separation by about its accuracy, for which its sureness stands.
    sureness = softmax(sharpness * model, axis=1).max(1).mean()
    ratios = by_name.separation / sureness * (nearness - by_name.background) / by_name.noise
    head = fit_guesses(names, inputs, softmax(sharpness * model + _BOLDNESS * ratios, axis=1))
    by_head = _examine(head.unseen, answers)
    # The head has also learnt the model's errors, so it is trusted no more than the names.
    separation = min(by_name.separation, by_head.separation) - _SHARED_ERROR
    if separation <= 0:
        return None
    weight = separation / sureness / by_head.noise / sharpness
    linear = Linear(-weight * by_head.background, 1) + head.linear * weight
    return Expert(linear, model + weight * (head.unseen - by_head.background))


def _examine(scores: np.ndarray, answers: np.ndarray) -> _Witness:
    """By least squares on the one-hot answers. Wrong answers only make it look worse."""
    (num_rows, size), shares = answers.shape, answers.mean(0)
    deviations, contrasts = deviate(scores), answers - shares
    variation = np.sum(contrasts**2)
    if not variation:
        return _Witness(0, scores.mean(0), 1)
    lift = np.sum(contrasts * deviations) / variation
    variance = np.sum((deviations - lift * contrasts) ** 2) / (num_rows * (size - 1))
    noise = max(1e-6, np.sqrt(variance))
    separation = lift / noise - _STANDARD_ERRORS / np.sqrt(variation)
    return _Witness(separation, scores.mean(0) - lift * shares, noise)
