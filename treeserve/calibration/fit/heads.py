"""Classifiers on the embedding. Each takes the values as equally common; the prior says more."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

from treeserve.calibration.fit.linear import Expert, Inputs, Linear, cross_validate
from treeserve.calibration.fit.names import Names

# Chosen on training rows. Blending sets each head's sharpness, so neither needs to be exact.
_INVERSE_PENALTY, _SHRINKAGE = 30, 2


def fit_logistic(names: Names, inputs: Inputs, labels: np.ndarray) -> Linear:
    """The better head from about ten labels for each value."""
    size = inputs.logprobs.shape[1]
    vectors, labels = np.vstack([inputs.vectors, names.vectors]), np.append(labels, names.labels)
    head, bias = np.zeros((vectors.shape[1], size)), np.zeros(size)
    if len(seen := np.unique(labels)) > 1:
        mean = vectors.mean(0)
        classifier = LogisticRegression(
            C=_INVERSE_PENALTY, class_weight="balanced", fit_intercept=False
        )
        # It warns of many values with one row each, as the names are, and of stopping early.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            weights = classifier.fit(vectors - mean, labels).coef_.T
        head[:, seen] = weights if len(seen) > 2 else weights * [-0.5, 0.5]
        bias = -mean @ head
    return Linear(bias, head=head)


def fit_prototypes(names: Names, inputs: Inputs, labels: np.ndarray) -> Linear:
    """The better head with fewer."""
    return _find_prototypes(names, inputs.vectors, np.eye(inputs.logprobs.shape[1])[labels])


def fit_guesses(names: Names, inputs: Inputs, guesses: np.ndarray) -> Expert:
    """`guesses` has each row's probability of each value."""
    return cross_validate(
        lambda own, memberships: _find_prototypes(names, own.vectors, memberships), inputs, guesses
    )


def point_at_names(names: Names, size: int) -> np.ndarray:
    """The weights that give a text's cosine with each value's name and description."""
    directions = names.vectors.T @ np.eye(size)[names.labels]
    return np.asarray(directions / np.linalg.norm(directions, axis=0).clip(1e-9))


def _find_prototypes(names: Names, vectors: np.ndarray, memberships: np.ndarray) -> Linear:
    """The cosine with each value's mean, once the ways in which a value's rows differ are muted.

    `memberships` says how much each row belongs to each value.
    """
    vectors = np.vstack([vectors, names.vectors])
    memberships = np.vstack([memberships, np.eye(memberships.shape[1])[names.labels]])
    mean = vectors.mean(0)
    prototypes = (vectors - mean).T @ memberships / memberships.sum(0).clip(1e-9)
    residuals = vectors - mean - memberships @ prototypes.T
    spread = residuals.T @ residuals
    spread /= _SHRINKAGE * spread.diagonal().mean() + 1e-9
    head = np.linalg.solve(spread + np.eye(len(mean)), prototypes)
    head /= np.sqrt((head * prototypes).sum(0).clip(0)) + 1e-6
    return Linear(-mean @ head, head=head)


def fit_prior(inputs: Inputs, labels: np.ndarray) -> Linear:
    return Linear(np.log1p(np.bincount(labels, minlength=inputs.logprobs.shape[1])))
