from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokentree.tree import Ints, count_shared


@dataclass(frozen=True, eq=False)
class Distribution:
    """What each token of a chain was sampled from, a row for each."""

    probabilities: NDArray[np.float32]
    token_ids: Ints | None = None
    """The token of each probability; repeats add up. None if rows span the vocabulary."""

    def __getitem__(self, rows: slice) -> "Distribution":
        token_ids = None if self.token_ids is None else self.token_ids[rows]
        return Distribution(self.probabilities[rows], token_ids)


def accept(paths: Sequence[Sequence[int]], chosen: Sequence[list[int]]) -> tuple[int, list[int]]:
    """The first path with the most accepted tokens, and those tokens with one of the target's.

    For each path, `chosen` has the target's token after the text, and after each of the path's.
    """
    num_accepted = list(map(count_shared, paths, chosen))
    best = num_accepted.index(max(num_accepted))
    return best, chosen[best][: num_accepted[best] + 1]
