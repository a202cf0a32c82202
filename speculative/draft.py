from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokentree import TokenTree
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


@dataclass(frozen=True)
class Verdict:
    best_path: int
    """The first of the paths with the most accepted tokens."""
    tokens: list[int]
    """The accepted tokens, and then one of the target's."""


@dataclass(frozen=True, eq=False)
class Draft:
    """Guesses at how a text goes on."""

    tree: TokenTree
    path_rows: list[list[int]]
    distribution: Distribution | None = None

    @classmethod
    def of(cls, paths: Iterable[Sequence[int]], distribution: Distribution | None = None) -> Self:
        return cls(*TokenTree.pack(map(tuple, paths)), distribution)

    def verify(self, choices: Sequence[int]) -> Verdict:
        """`choices` holds the target's token after the text, and then after each row."""
        paths = [self.tree.tokens[rows].tolist() for rows in self.path_rows]
        chosen = [[choices[row + 1] for row in (-1, *rows)] for rows in self.path_rows]
        num_accepted = list(map(count_shared, paths, chosen))
        best = num_accepted.index(max(num_accepted))
        return Verdict(best, chosen[best][: num_accepted[best] + 1])
