"""Applies a profile's corrections to probabilities."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from decision.answers.fields import VariableScores
from decision.calibration.profile import Correction

# Part of the profile's format. Below it, a score says nothing more.
_MIN_PROBABILITY = 1e-12


def centre(probabilities: ArrayLike) -> np.ndarray:
    logprobs = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return np.asarray(logprobs - logprobs.mean(-1, keepdims=True))


class Corrector:
    def __init__(self, corrections: Mapping[str, Correction]) -> None:
        self._terms = {
            id_: (c.scale, np.array(c.bias), np.array(c.matrix)) for id_, c in corrections.items()
        }

    def correct(self, scores: Mapping[str, VariableScores]) -> dict[str, VariableScores]:
        return {
            id_: self._correct(id_, own) if id_ in self._terms else own
            for id_, own in scores.items()
        }

    def _correct(self, variable_id: str, raw: VariableScores) -> VariableScores:
        (scale, bias, matrix), x = self._terms[variable_id], centre(raw.probabilities)
        logits = scale * x + bias + (x @ matrix if matrix.size else 0)
        weights = np.exp(logits - logits.max())
        return raw._replace(probabilities=(weights / weights.sum()).tolist(), by_case=None)
