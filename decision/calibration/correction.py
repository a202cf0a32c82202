"""Applies a profile's corrections to probabilities."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import ArrayLike

from decision.answers.fields import VariableScores
from decision.scoring.states import States
from treeserve_client.wire.profile import Correction, Packed

# Part of the profile's format. Below it, a score says nothing more.
_MIN_PROBABILITY = 1e-12
_MAX_CACHED_WEIGHTS = 2**23


def centre(probabilities: ArrayLike) -> np.ndarray:
    logprobs = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return np.asarray(logprobs - logprobs.mean(-1, keepdims=True))


def pack(numbers: np.ndarray) -> Packed:
    return b64encode(numbers.astype("<f2").tobytes()).decode()


def unpack(packed: Packed) -> np.ndarray:
    return np.asarray(np.nan_to_num(np.frombuffer(b64decode(packed), "<f2")), np.float32)


# A profile's weights take longer to unpack than one context takes on a GPU.
@cached(LRUCache(_MAX_CACHED_WEIGHTS, lambda weights: weights.size + 1024), lock=Lock())
def _unpack_weights(packed: Packed) -> np.ndarray:
    return unpack(packed)


class Corrector:
    def __init__(self, corrections: Mapping[str, Correction]) -> None:
        self._terms = {
            id_: (c.scale, np.array(c.bias), np.array(c.matrix), _unpack_weights(c.embedding))
            for id_, c in corrections.items()
        }
        self._state_heads = {
            id_: (c.layer, _unpack_weights(c.state)) for id_, c in corrections.items() if c.state
        }

    def correct(
        self,
        scores: Mapping[str, VariableScores],
        embedding: np.ndarray | None = None,
        states: States | None = None,
    ) -> dict[str, VariableScores]:
        return {
            id_: self._correct(id_, own, embedding, states) if id_ in self._terms else own
            for id_, own in scores.items()
        }

    def _correct(
        self,
        variable_id: str,
        raw: VariableScores,
        embedding: np.ndarray | None,
        states: States | None,
    ) -> VariableScores:
        (scale, bias, matrix, head), x = self._terms[variable_id], centre(raw.probabilities)
        logits = scale * x + bias + (x @ matrix if matrix.size else 0)
        if head.size:
            assert embedding is not None
            logits += embedding @ head.reshape(len(embedding), -1)
        if variable_id in self._state_heads:
            assert states
            layer, head = self._state_heads[variable_id]
            state = states[variable_id, layer].astype(np.float32)
            logits += state @ head.reshape(len(state), -1)
        weights = np.exp(logits - logits.max())
        return raw._replace(probabilities=(weights / weights.sum()).tolist(), by_case=None)
