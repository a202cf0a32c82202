from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokentree.threads import with_checkpoints

Path: TypeAlias = tuple[int, ...]
Ints: TypeAlias = NDArray[np.int32]


def count_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, eq=False)
class TokenTree:
    """Token paths with their shared prefixes merged, one row for each node.

    Rows are depth-first, so node `j` and its descendants are rows `j` to `subtree_ends[j] - 1`.
    Nodes of depth 0 follow the context directly; there may be several.
    """

    tokens: Ints
    depths: Ints
    subtree_ends: Ints

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def pack(cls, paths: Iterable[Path]) -> tuple[Self, list[list[int]]]:
        """Merge paths into a tree, and give each path's rows. Siblings keep their first order."""
        nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node, numbered as first seen
        path_nodes: list[list[int]] = []
        for path in with_checkpoints(paths):
            node = -1
            path_nodes.append(
                [node := nodes.setdefault((node, token), len(nodes)) for token in path]
            )
        parents = [parent for parent, _ in nodes]

        # A parent is numbered before its children, so one sweep each way is enough.
        sizes = [1] * (len(nodes) + 1)
        for node in reversed(range(len(nodes))):
            sizes[parents[node]] += sizes[node]
        tokens, depths, subtree_ends = np.empty((3, len(nodes)), np.int32)
        rows: list[int] = []
        next_child_row = {-1: 0}
        for (parent, token), node in with_checkpoints(nodes.items()):
            row = next_child_row[parent]
            next_child_row[parent] += sizes[node]
            next_child_row[node] = row + 1
            rows.append(row)
            tokens[row] = token
            depths[row] = depths[rows[parent]] + 1 if parent >= 0 else 0
            subtree_ends[row] = row + sizes[node]
        path_rows = [[rows[node] for node in path] for path in path_nodes]
        return cls(tokens, depths, subtree_ends), path_rows

    @property
    def is_chain(self) -> bool:
        """Whether it has one path, and so is plain text."""
        return not len(self) or int(self.depths[-1]) == len(self) - 1

    def mask(self, start: int = 0, stop: int | None = None) -> NDArray[np.bool_]:
        """Whether each of rows `start:stop` sees each of rows `:stop`: itself and its ancestors."""
        columns = np.arange(len(self))[:stop]
        rows = columns[start:, None]
        return (columns <= rows) & (rows < self.subtree_ends[:stop])
