from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from tokentree.tree import Ints, Path, TokenTree, count_shared


class Fork(NamedTuple):
    """A question to the model: after the context and `path`, how likely is each choice?"""

    path: Path
    choices: tuple[int, ...]


class Tap(NamedTuple):
    """Asks for the hidden state at the end of `path`, after this many layers."""

    path: Path
    layer: int


_Read = TypeVar("_Read", Fork, Tap)


class TreeQuery:
    """Forks and taps, and the tree that answers them all in one pass.

    Each is read at its path's last token, so no path may be empty. Choices take no rows.
    """

    def __init__(self, forks: Iterable[Fork], taps: Iterable[Tap] = ()) -> None:
        self.forks, self.taps = tuple(forks), tuple(taps)
        paths = self._list_paths()
        if not (paths and all(paths) and all(fork.choices for fork in self.forks)):
            raise ValueError(
                "a query needs forks or taps, each with a path, and forks need choices"
            )
        self.tree, path_rows = TokenTree.pack(paths)
        ends: Ints = np.array([rows[-1] for rows in path_rows], np.int32)
        self.fork_rows, self.tap_rows = ends[: len(self.forks)], ends[len(self.forks) :]
        self.fork_widths: Ints = np.array([len(fork.choices) for fork in self.forks], np.int32)
        self.choices: Ints = np.array([t for fork in self.forks for t in fork.choices], np.int32)
        self._parts: dict[int, list[TreeQuery]] = {}

    @cached_property
    def depth(self) -> int:
        """Tokens in the longest path."""
        return max(map(len, self._list_paths()))

    @cached_property
    def num_layers(self) -> int | None:
        """How many of the model's layers it needs, unless a fork needs them all."""
        return None if self.forks else max(tap.layer for tap in self.taps)

    def split(self, max_rows: int) -> list["TreeQuery"]:
        """Queries of at most `max_rows` rows that hold these forks and taps, in the same order."""
        if len(self.tree) <= max_rows:
            return [self]
        if self.depth > max_rows:
            raise ValueError(f"a path of {self.depth} tokens does not fit {max_rows} rows")
        # Every context leaves different room; rounding down lets them share a few splits.
        max_rows = self.depth + (1 << (max_rows - self.depth).bit_length() >> 1)
        if max_rows not in self._parts:
            with_forks = [TreeQuery(forks) for forks in _group(self.forks, max_rows)]
            with_taps = [TreeQuery((), taps) for taps in _group(self.taps, max_rows)]
            self._parts[max_rows] = with_forks + with_taps
        return self._parts[max_rows]

    def _list_paths(self) -> list[Path]:
        return [*(fork.path for fork in self.forks), *(tap.path for tap in self.taps)]


def _group(reads: Sequence[_Read], max_rows: int) -> list[list[_Read]]:
    groups: list[list[_Read]] = []
    num_rows = 0
    previous: Path = ()
    for read in reads:
        # An upper bound, and exact when the paths come depth-first.
        num_rows += len(read.path) - count_shared(previous, read.path)
        if num_rows > max_rows or not groups:
            groups.append([])
            num_rows = len(read.path)
        groups[-1].append(read)
        previous = read.path
    return groups
