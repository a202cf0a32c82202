"""Fits one variable's correction to its labels, in the form that cross-validates best."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from decision.calibration.correction import centre
from decision.calibration.profile import Correction

_NUM_FOLDS = 5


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


@dataclass(frozen=True)
class _Fit:
    scale: float
    bias: np.ndarray
    matrix: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * x + self.bias + (x @ self.matrix if self.matrix.size else 0))


def fit_correction(probabilities: np.ndarray, labels: np.ndarray, allow_matrix: bool) -> Correction:
    """Takes a row of probabilities and the index of its label, in random order."""
    x = centre(probabilities)
    # With two values, a matrix is only a temperature.
    forms = [f for f in _FORMS if f.method != "matrix" or (allow_matrix and x.shape[1] > 2)]
    trials = {form: _cross_validate(form, x, labels) for form in forms}
    form = min(forms, key=lambda form: trials[form][0])
    fit, sharpness = _fit(form, x, labels), trials[form][1]
    return Correction(
        method=form.method,
        scale=sharpness * fit.scale,
        bias=np.round(sharpness * fit.bias, 6).tolist(),
        matrix=np.round(sharpness * fit.matrix, 6).tolist(),
    )


def _cross_validate(form: _Form, x: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The loss on unseen rows, and the factor that undoes the doubt which penalties add."""
    folds, logits = np.arange(len(x)) % _NUM_FOLDS, np.empty_like(x)
    for fold in range(_NUM_FOLDS):
        is_out = folds == fold
        logits[is_out] = _fit(form, x[~is_out], labels[~is_out]).predict(x[is_out])

    def measure(sharpness: float) -> float:
        return _log_loss(sharpness * logits, labels)[0] + (sharpness - 1) ** 2 / 2

    best = minimize_scalar(measure, bounds=(0.25, 4), method="bounded")
    return float(best.fun), float(best.x)


def _fit(form: _Form, x: np.ndarray, labels: np.ndarray) -> _Fit:
    size, mean = x.shape[1], x.mean(0)
    has_bias = form.method != "temperature"
    whitening = _whiten(x - mean) if form.method == "matrix" else np.empty((size, 0))
    inputs = np.hstack([np.ones((len(x), int(has_bias))), (x - mean) @ whitening])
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
        logits = (1 + theta[0]) * x - theta[1] * offset + inputs @ theta[2:].reshape(-1, size)
        loss, slopes = _log_loss(logits, labels)
        own = [np.sum(slopes * x), -slopes.sum(0) @ offset]
        gradient = np.concatenate([own, (inputs.T @ slopes).ravel()])
        return loss + penalties @ theta**2 / 2, gradient + penalties * theta

    start = np.zeros(len(penalties))
    theta = minimize(measure, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
    weights = theta[2:].reshape(-1, size)
    bias = weights[: int(has_bias)].sum(0) - theta[1] * offset
    if form.method != "matrix":
        return _Fit(float(1 + theta[0]), bias, np.empty(0))
    matrix = whitening @ weights[1:]
    return _Fit(float(1 + theta[0]), bias - mean @ matrix, matrix)


def _whiten(deviations: np.ndarray) -> np.ndarray:
    """Scores move together, so a penalty on them as they are would mute the small directions."""
    variances, axes = np.linalg.eigh(deviations.T @ deviations / len(deviations))
    return np.asarray(axes / np.sqrt(variances + 0.1 * variances.mean() + 1e-6))


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Summed, and its slope in each logit."""
    logprobs, rows = log_softmax(logits, axis=1), np.arange(len(labels))
    slopes = np.exp(logprobs)
    slopes[rows, labels] -= 1
    return -float(logprobs[rows, labels].sum()), slopes
