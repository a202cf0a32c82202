from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokentree.query import TreeQuery
from tokentree.reasoning import Thought


@dataclass(frozen=True)
class Scores:
    logprobs: NDArray[np.float32]
    """Whole-vocabulary log-probabilities, aligned with `TreeQuery.choices`."""
    num_cached_tokens: int
    """Leading context tokens that were read from the prefix cache."""
    num_rows: int
    """Tokens run through the model after the context."""
    thought: Thought | None = None
    """What the model wrote before the tree, in a shard with reasoning."""


class Scorer(Protocol):
    @property
    def max_tokens(self) -> int:
        """The most that a context and any one fork's path may hold together."""

    async def score(
        self,
        context: list[int],
        query: TreeQuery,
        cache_salt: str | None = None,
        prefix_len: int = 0,
    ) -> Scores:
        """Score every fork as if its path alone followed the context.

        Only calls with the same `cache_salt` share cached prefixes. `prefix_len` says how many of
        the context's tokens other calls will also begin with, and affects only speed. Cancelling
        frees all that the call holds.
        """
