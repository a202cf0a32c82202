"""A classifier on one layer's hidden state.

It is ridge regression, for which one decomposition gives every penalty's leave-one-out predictions.
"""

import numpy as np

from treeserve.calibration.fit.linear import Expert, Linear, StateHead

# For each dimension of the state.
_PENALTIES = 0.03, 0.1, 0.3, 1, 3, 10
# As a share of the mean spread. Without it, a dimension that holds only rounding would count fully.
_MIN_SPREAD = 0.1


def fit_state_head(layer: int, states: np.ndarray, labels: np.ndarray, size: int) -> Expert:
    """`size` counts the values. Blending sets the head's sharpness, and adds their frequencies."""
    states = states.astype(np.float64)
    mean, spreads = states.mean(0), states.std(0)
    spreads += _MIN_SPREAD * spreads.mean() + 1e-6
    features, answers = (states - mean) / spreads, np.eye(size)[labels]
    # The penalty shrinks a rare value most, so the head would be too sure of the common ones.
    answers *= np.sqrt(len(labels) / size / answers.sum(0).clip(1))
    targets = answers - answers.mean(0)
    variances, axes = _decompose(features)
    projected = axes.T @ targets

    def predict_unseen(penalty: float) -> np.ndarray:
        kept = variances / (variances + penalty)
        leverages = axes**2 @ kept + 1 / len(labels)
        errors = targets - axes @ (kept[:, None] * projected)
        return np.asarray(targets - errors / (1 - leverages)[:, None])

    unseen = {own * len(mean): predict_unseen(own * len(mean)) for own in _PENALTIES}
    penalty = min(unseen, key=lambda own: np.square(unseen[own] - targets).sum())
    weights = features.T @ (axes @ (projected / (variances + penalty)[:, None])) / spreads[:, None]
    return Expert(Linear(-mean @ weights, state_head=StateHead(layer, weights)), unseen[penalty])


def _decompose(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared singular values and the left singular vectors, from the smaller Gram matrix."""
    if len(features) <= features.shape[1]:
        variances, axes = np.linalg.eigh(features @ features.T)
        return variances.clip(0), axes
    variances, axes = np.linalg.eigh(features.T @ features)
    is_real = variances > 1e-9
    return variances[is_real], features @ axes[:, is_real] / np.sqrt(variances[is_real])
