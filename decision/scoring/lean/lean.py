import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from decision.answers.fields import VariableScores
from decision.scoring.trie import Floats
from tokentree.query import TreeQuery

Biases: TypeAlias = Mapping[str, Floats]
"""By the id of a question: what is added to the log-probability of each of its replies."""

# Part of prompt versions 2 to 4.
_MIDDLE_WEIGHT = 3


class Probe(NamedTuple):
    """A text that is scored as a context would be."""

    text: str
    query: TreeQuery


class Lean:
    """It is measured once for each schema, so it costs a context nothing."""

    def __init__(self, probes: Sequence[Probe] = ()) -> None:
        self.probes = probes
        self.biases: Biases | None = None if probes else {}
        """Kept by the first request that measures them, under the lock."""
        self.lock = asyncio.Lock()

    def estimate(self, logprobs_by_probe: Sequence[Floats]) -> Biases:
        raise NotImplementedError


def favour_middle(size: int) -> Floats:
    """When the model is unsure of a number, one in the middle is the least wrong."""
    return np.asarray(_MIDDLE_WEIGHT - (_MIDDLE_WEIGHT - 1) * abs(np.linspace(-1, 1, size)))


def add_bias(scores: VariableScores, bias: Floats) -> VariableScores:
    weights = np.exp(bias) * scores.probabilities
    return scores._replace(probabilities=(weights / weights.sum()).tolist())
