"""Fits the model's scores to a variable's labels, in the form that cross-validates best."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from treeserve.calibration.fit.linear import (
    Expert,
    Inputs,
    Linear,
    measure_log_loss,
    predict_unseen,
)
from treeserve_client.wire.profile import Method


class _Form(NamedTuple):
    """Penalties are squared, and weighed against the summed log loss."""

    method: Literal["temperature", "bias", "matrix"]
    bias_penalty: float = 0
    matrix_penalty: float = 0


_FORMS = [
    _Form("temperature"),
    *(_Form("bias", penalty) for penalty in (100, 3, 0.1)),
    *(_Form("matrix", 3, penalty) for penalty in (100, 20, 4, 1)),
]


def fit_rescaling(inputs: Inputs, labels: np.ndarray, allow_matrix: bool) -> tuple[Expert, Method]:
    # With two values, a matrix is only a temperature.
    allow_matrix &= inputs.logprobs.shape[1] > 2
    forms = [form for form in _FORMS if form.method != "matrix" or allow_matrix]
    unseen = {form: predict_unseen(partial(_fit, form), inputs, labels) for form in forms}
    trials = {form: _sharpen(logits, labels) for form, logits in unseen.items()}
    form = min(forms, key=lambda form: trials[form][0])
    sharpness = trials[form][1]
    return Expert(_fit(form, inputs, labels) * sharpness, unseen[form] * sharpness), form.method


def _sharpen(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The loss, and the factor that undoes the doubt which penalties add."""

    def measure(sharpness: float) -> float:
        return measure_log_loss(sharpness * logits, labels)[0] + (sharpness - 1) ** 2 / 2

    best = minimize_scalar(measure, bounds=(0.25, 4), method="bounded")
    return float(best.fun), float(best.x)


def _fit(form: _Form, inputs: Inputs, labels: np.ndarray) -> Linear:
    x = inputs.logprobs
    size, mean = x.shape[1], x.mean(0)
    has_bias = form.method != "temperature"
    whitening = _whiten(x - mean) if form.method == "matrix" else np.empty((size, 0))
    features = np.hstack([np.ones((len(x), int(has_bias))), (x - mean) @ whitening])
    # One weight takes off the mean score, so that a few rows can remove every value's bias.
    offset = mean * has_bias
    penalties = np.concatenate(
        [
            [0.1, 0.1],
            np.full(size * has_bias, form.bias_penalty),
            np.full(size * whitening.shape[1], form.matrix_penalty),
        ]
    )

    def measure(theta: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (1 + theta[0]) * x - theta[1] * offset + features @ theta[2:].reshape(-1, size)
        loss, slopes = measure_log_loss(logits, labels)
        own = [np.sum(slopes * x), -slopes.sum(0) @ offset]
        gradient = np.concatenate([own, (features.T @ slopes).ravel()])
        return loss + penalties @ theta**2 / 2, gradient + penalties * theta

    start = np.zeros(len(penalties))
    theta = minimize(measure, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
    weights = theta[2:].reshape(-1, size)
    bias = weights[: int(has_bias)].sum(0) - theta[1] * offset
    if form.method != "matrix":
        return Linear(bias, float(1 + theta[0]))
    matrix = whitening @ weights[1:]
    return Linear(bias - mean @ matrix, float(1 + theta[0]), matrix)


def _whiten(deviations: np.ndarray) -> np.ndarray:
    """Scores move together, so a penalty on them as they are would mute the small directions."""
    variances, axes = np.linalg.eigh(deviations.T @ deviations / len(deviations))
    return np.asarray(axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-6))
