"""A step's rows, cut into the tiles that the attention kernel's programs take."""

from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from tokentree.tree import Ints, TokenTree
from treepass.worker.batch import TreeChunk

TILE_FIELDS = 9


def count_hidden_keys(chunk: TreeChunk, may_hide_all: bool = False) -> int:
    """How many of each row's latest keys FlashAttention is to leave to our kernel.

    Version 3 skips a row that has no key left. Version 2 writes its log-sum over another row's, or
    past the buffer. So there, nothing is hidden if the cache holds less than the tree is long, and
    the kernel redoes the tree's rows whole.
    """
    return chunk.stop if may_hide_all or chunk.num_cached_keys >= chunk.stop else 0


class Tiling(NamedTuple):
    group_size: int
    """The heads that share a KV head are packed as rows, so that they share its loads."""
    num_rows: int
    hides_keys: bool


class TreeTiles:
    """The table never moves, so a CUDA graph that holds the kernel finds each step's rows in it."""

    def __init__(
        self, tiling: Tiling, max_requests: int, max_tokens: int, device: torch.device
    ) -> None:
        self.tiling = tiling
        max_tiles = max_tokens * tiling.group_size // tiling.num_rows + max_requests
        self.table = torch.zeros(1 + max_tiles * TILE_FIELDS, dtype=torch.int64, device=device)
        """The number of tiles, and then each one's fields."""
        self._trees: dict[TokenTree, torch.Tensor] = {}

    def cut(self, chunks: list[TreeChunk], may_hide_all: bool = False) -> None:
        trees = list(dict.fromkeys(chunk.request.tree for chunk in chunks))
        if trees and set(trees) != self._trees.keys():
            self._trees = _copy_trees(trees, self.table.device)
        group_size, num_rows, hides_keys = self.tiling
        fields: list[int] = []
        for chunk in chunks:
            num_hidden_keys = count_hidden_keys(chunk, may_hide_all) if hides_keys else 0
            # The context's rows then lack their latest keys too. They count as nodes below zero.
            start = chunk.start - chunk.num_context_rows if num_hidden_keys else chunk.start
            tree = chunk.request.tree
            tile = (
                chunk.batch_index,
                chunk.batch_row + start - chunk.start,
                chunk.request.context_len,
                start,
                chunk.stop,
                self._trees[tree].data_ptr(),
                len(tree),
                num_hidden_keys,
            )
            for first_row in range(0, (chunk.stop - start) * group_size, num_rows):
                fields += [*tile, first_row]
        table = np.array([len(fields) // TILE_FIELDS, *fields], np.int64)
        async_tensor_h2d(table, out=self.table[: len(table)])


def _copy_trees(trees: list[TokenTree], device: torch.device) -> dict[TokenTree, torch.Tensor]:
    """Each one's subtree ends, its depths, and the starts and the lengths of its gaps."""
    parts = [part for tree in trees for part in (tree.subtree_ends, tree.depths, *find_gaps(tree))]
    joined = async_tensor_h2d(np.concatenate(parts), device, torch.int32)
    return dict(zip(trees, joined.split([4 * len(tree) for tree in trees]), strict=True))


@lru_cache(maxsize=256)
def find_gaps(tree: TokenTree) -> tuple[Ints, Ints]:
    """For each row, the start and the length of the longest run of earlier rows that it cannot see.

    No later row sees them either, so a tile skips its first row's. That is most of a wide tree.
    """
    # A row that follows its parent has its parent's gap.
    firsts = np.flatnonzero(np.diff(tree.depths, prepend=0) <= 0)
    gaps: list[tuple[int, int]] = []
    path = [(-1, -1, (0, 0))]
    for row, depth in zip(firsts.tolist(), tree.depths[firsts].tolist(), strict=True):
        while path[-1][1] >= depth:
            path.pop()
        first, first_depth, inherited = path[-1]
        start = first + depth - first_depth
        gaps.append(max(inherited, (start, row - start), key=itemgetter(1)))
        path.append((row, depth, gaps[-1]))
    starts, lengths = np.array(gaps, np.int32).repeat(np.diff(firsts, append=len(tree)), 0).T
    return starts, lengths
