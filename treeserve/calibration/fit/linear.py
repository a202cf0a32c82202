"""Every fit is linear in a row's inputs. So a blend of fits is one `Correction`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np

from decision.calibration.correction import pack
from treeserve_client.wire.profile import Correction, Method

NUM_FOLDS = 5


class Inputs(NamedTuple):
    """Of one variable, with a row for each text."""

    logprobs: np.ndarray
    """The model's, centred."""
    vectors: np.ndarray
    """With no columns if there is no embedder."""
    states: Mapping[int, np.ndarray] = MappingProxyType({})
    """The model's hidden states, by layer."""

    def take(self, rows: np.ndarray) -> "Inputs":
        states = {layer: own[rows] for layer, own in self.states.items()}
        return Inputs(self.logprobs[rows], self.vectors[rows], states)


class StateHead(NamedTuple):
    layer: int
    weights: np.ndarray


@dataclass(frozen=True)
class Linear:
    bias: np.ndarray
    scale: float = 0
    matrix: np.ndarray | None = None
    head: np.ndarray | None = None
    """The weights on the embedding."""
    state_head: StateHead | None = None

    def predict(self, inputs: Inputs) -> np.ndarray:
        logits = self.scale * inputs.logprobs + self.bias
        if self.matrix is not None:
            logits += inputs.logprobs @ self.matrix
        if self.head is not None:
            logits += inputs.vectors @ self.head
        if self.state_head:
            logits += inputs.states[self.state_head.layer] @ self.state_head.weights
        return np.asarray(logits)

    def __add__(self, other: Self) -> "Linear":
        assert not (self.state_head and other.state_head)

        def add(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
            return first if second is None else second if first is None else first + second

        return Linear(
            self.bias + other.bias,
            self.scale + other.scale,
            add(self.matrix, other.matrix),
            add(self.head, other.head),
            self.state_head or other.state_head,
        )

    def __mul__(self, factor: float) -> "Linear":
        matrix, head = (None if own is None else factor * own for own in (self.matrix, self.head))
        state_head = None
        if self.state_head and factor:  # without one, a request need not read the state
            state_head = self.state_head._replace(weights=factor * self.state_head.weights)
        return Linear(factor * self.bias, factor * self.scale, matrix, head, state_head)

    def to_correction(self, method: Method) -> Correction:
        return Correction(
            method=method,
            scale=float(self.scale),
            bias=np.round(self.bias, 6).tolist(),
            matrix=[] if self.matrix is None else np.round(self.matrix, 6).tolist(),
            embedding="" if self.head is None else pack(self.head),
            state=pack(self.state_head.weights) if self.state_head else "",
            layer=self.state_head.layer if self.state_head else 0,
        )


class Expert(NamedTuple):
    """One way to predict a variable."""

    linear: Linear
    unseen: np.ndarray
    """The logits of each row that it learnt from, from a fit without that row."""


Learner = Callable[[Inputs, np.ndarray], Linear]
"""From inputs and each row's label."""


def predict_unseen(learn: Learner, inputs: Inputs, labels: np.ndarray) -> np.ndarray:
    """By cross-validation. The rows are in random order."""
    folds, logits = np.arange(len(labels)) % NUM_FOLDS, np.empty_like(inputs.logprobs)
    for fold in range(NUM_FOLDS):
        is_out = folds == fold
        logits[is_out] = learn(inputs.take(~is_out), labels[~is_out]).predict(inputs.take(is_out))
    return logits


def cross_validate(learn: Learner, inputs: Inputs, labels: np.ndarray) -> Expert:
    return Expert(learn(inputs, labels), predict_unseen(learn, inputs, labels))


def measure_log_loss(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Summed, and its slope in each logit."""
    by_value = logits.T.copy()  # NumPy is slow to reduce along a short last axis
    by_value -= by_value.max(0)
    slopes, truths = np.exp(by_value), (labels, np.arange(len(labels)))
    totals = slopes.sum(0)
    slopes /= totals
    slopes[truths] -= 1
    return float(np.log(totals).sum() - by_value[truths].sum()), slopes.T


def deviate(logits: np.ndarray) -> np.ndarray:
    """Without what all rows share, and what all of a row's values share."""
    logits = logits - logits.mean(0)
    return np.asarray(logits - logits.mean(1, keepdims=True))


def measure_spread(logits: np.ndarray) -> float:
    return max(1e-6, float(deviate(logits).std()))
