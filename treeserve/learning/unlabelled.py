"""What can be learnt with no labels."""

import numpy as np
from scipy.special import logit, softmax

from decision.calibration.correction import centre
from treeserve.learning.linear import Inputs, Linear
from treeserve.learning.names import Names


def even_out(logprobs: np.ndarray) -> Linear:
    """Divides by the mean prediction, as if the values were equally common."""
    return Linear(-centre(softmax(logprobs, axis=1).mean(0)), 1)


def even_out_labels(logprobs: list[np.ndarray]) -> list[Linear]:
    """Most labels apply to few rows, so each is brought to the mean of them all, not to a half."""
    means = np.array([softmax(rows, axis=1)[:, 0].mean() for rows in logprobs]).clip(1e-9, 1 - 1e-9)
    return [Linear(np.array([shift, 0]), 1) for shift in logit(means.mean()) - logit(means)]


def self_train(names: Names, inputs: Inputs, evened: Linear) -> Linear | None:
    return None
