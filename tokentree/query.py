from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokentree.tree import Ints, Path, TokenTree, count_shared


class Fork(NamedTuple):
    """A question to the model: after the context and `path`, how likely is each choice?"""

    path: Path
    choices: tuple[int, ...]


class TreeQuery:
    """Forks, and the tree that answers them all in one pass.

    A fork is read at its path's last token, so no path may be empty. Choices take no rows.
    """

    def __init__(self, forks: Iterable[Fork]) -> None:
        self.forks = tuple(forks)
        if not self.forks or not all(fork.path and fork.choices for fork in self.forks):
            raise ValueError("a query needs forks, each with a path and choices")
        self.tree, path_rows = TokenTree.pack(fork.path for fork in self.forks)
        self.fork_rows: Ints = np.array([rows[-1] for rows in path_rows], np.int32)
        self.fork_widths: Ints = np.array([len(fork.choices) for fork in self.forks], np.int32)
        self.choices: Ints = np.array([t for fork in self.forks for t in fork.choices], np.int32)
        self._parts: dict[int, list[TreeQuery]] = {}

    @cached_property
    def depth(self) -> int:
        """Tokens in the longest path."""
        return max(len(fork.path) for fork in self.forks)

    def split(self, max_rows: int) -> list["TreeQuery"]:
        """Queries of at most `max_rows` rows that hold these forks, in the same order."""
        if len(self.tree) <= max_rows:
            return [self]
        if self.depth > max_rows:
            raise ValueError(f"a path of {self.depth} tokens does not fit {max_rows} rows")
        # Every context leaves different room; rounding down lets them share a few splits.
        max_rows = self.depth + (1 << (max_rows - self.depth).bit_length() >> 1)
        if max_rows not in self._parts:
            self._parts[max_rows] = [TreeQuery(forks) for forks in self._group(max_rows)]
        return self._parts[max_rows]

    def _group(self, max_rows: int) -> list[list[Fork]]:
        groups: list[list[Fork]] = [[]]
        num_rows = 0
        previous: Path = ()
        for fork in self.forks:
            # An upper bound, and exact when the forks come depth-first.
            num_rows += len(fork.path) - count_shared(previous, fork.path)
            if num_rows > max_rows:
                groups.append([])
                num_rows = len(fork.path)
            groups[-1].append(fork)
            previous = fork.path
        return groups
