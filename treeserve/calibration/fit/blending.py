"""Stacking: weighs experts by how they did on rows that they had not seen."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy.optimize import minimize

from treeserve.calibration.fit.linear import Expert, measure_log_loss


def blend(experts: Sequence[Expert], labels: np.ndarray) -> Expert:
    logits = np.stack([expert.unseen for expert in experts], axis=-1)
    logits -= logits.mean(1, keepdims=True)
    # In these units, one penalty suits every expert. One that says nothing gets no weight.
    units = logits.std((0, 1)).clip(1e-2)

    def measure(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slopes = measure_log_loss(logits @ (weights / units), labels)
        gradient = np.tensordot(slopes, logits, 2) / units
        return loss + weights @ weights / 2, gradient + weights

    start, bounds = np.zeros(len(experts)), [(0, None)] * len(experts)
    weights = minimize(measure, start, jac=True, method="L-BFGS-B", bounds=bounds).x / units
    terms = [expert.linear * weight for expert, weight in zip(experts, weights, strict=True)]
    return Expert(reduce(operator.add, terms), logits @ weights)
