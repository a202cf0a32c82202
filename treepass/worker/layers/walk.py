"""The order in which recurrent layers visit a step's tree rows, and where each row's inputs lie.

A walk is depth-first. It keeps one state, and a stack of those that it has to come back to.
A *whole* walk also takes the context's rows of its step, as a chain above the tree.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from vllm.utils.torch_utils import async_tensor_h2d

from tokentree.tree import TokenTree
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.layers.segments import Indices, cut_run, cut_tree


class _Walk(NamedTuple):
    """One chunk's nodes: the ancestors that earlier steps computed, and then its own rows.

    Its inputs are numbered from the context's last few, which the convolution also reads.
    """

    taps: Indices
    levels: Indices
    """[nodes, 2]: the last two columns of `Walks.moves`."""
    subtree_sizes: Indices
    segments: Indices
    carried: Indices
    """The inputs that the tree's next chunk needs."""


@dataclass(frozen=True)
class Walks:
    """The walks of all a step's chunks, on the device.

    A layer's inputs are one table: the step's `input_rows`, each chunk's convolution state, a row
    of zeros, and what each of the `resumed` requests carried over.
    """

    input_rows: torch.Tensor
    tree_rows: torch.Tensor
    tree_nodes: torch.Tensor
    """The node of each of `tree_rows`."""
    taps: torch.Tensor
    """[nodes, width]: the inputs that a node's convolution reads, ending in its own."""
    moves: torch.Tensor
    """[nodes, 3]: a node's row of the step, the stack level to load before it, and the one to save
    after it. Each may be -1 for none. Level 0 is the context's state."""
    subtree_sizes: torch.Tensor
    segments: torch.Tensor
    """As `cut_tree` gives them."""
    starts: torch.Tensor
    """Each chunk's first segment, and then the number of segments."""
    num_chunks: torch.Tensor
    """Without any padding."""
    stack_depth: int
    resumed: list[TreeRequest]
    unfinished: dict[TreeRequest, torch.Tensor]
    """With the inputs that each must carry over."""
    is_whole: bool = False

    @classmethod
    def of(cls, chunks: list[TreeChunk], width: int, device: torch.device) -> Self:
        history = width - 1
        input_rows = [
            np.arange(chunk.batch_row - min(chunk.num_context_rows, history), chunk.batch_end)
            for chunk in chunks
        ]
        next_input, first_state = 0, sum(map(len, input_rows))
        zeros = first_state + len(chunks) * history
        next_carried = zeros + 1
        taps, moves, sizes, segments, unfinished, first_node = [], [], [], [], {}, 0
        for index, (chunk, rows) in enumerate(zip(chunks, input_rows, strict=True)):
            walk = _plan(chunk.request.tree, chunk.start, chunk.stop, width)
            # Where the inputs lie that came before this step's.
            num_earlier = history + len(walk.taps) - len(rows)
            if chunk.start:
                earlier = next_carried + np.arange(num_earlier)
                next_carried += num_earlier
            else:
                earlier = first_state + (index + 1) * history + np.arange(-num_earlier, 0)
                earlier[: max(0, history - chunk.request.context_len)] = zeros
            places = np.concatenate([earlier, next_input + np.arange(len(rows))])
            next_input += len(rows)

            taps.append(places[walk.taps])
            outputs = np.full(len(walk.taps), -1)
            outputs[chunk.start - chunk.stop :] = chunk.batch_rows
            moves.append(np.column_stack([outputs, walk.levels]))
            sizes.append(walk.subtree_sizes)
            segments.append(first_node + walk.segments)
            first_node += len(walk.taps)
            if not chunk.is_last:
                unfinished[chunk.request] = async_tensor_h2d(places[walk.carried], device)

        all_moves = np.concatenate(moves)
        tree_nodes = np.flatnonzero(all_moves[:, 0] >= 0)
        return cls(
            input_rows=async_tensor_h2d(np.concatenate(input_rows), device),
            tree_rows=async_tensor_h2d(all_moves[tree_nodes, 0], device),
            tree_nodes=async_tensor_h2d(tree_nodes, device),
            taps=async_tensor_h2d(np.concatenate(taps), device),
            moves=async_tensor_h2d(all_moves, device),
            subtree_sizes=async_tensor_h2d(np.concatenate(sizes), device),
            segments=async_tensor_h2d(np.concatenate(segments), device),
            starts=async_tensor_h2d(np.cumsum([0, *map(len, segments)]), device),
            num_chunks=async_tensor_h2d(np.array([len(chunks)]), device),
            stack_depth=1 + max(0, int(all_moves[:, 2].max())),
            resumed=[chunk.request for chunk in chunks if chunk.start],
            unfinished=unfinished,
        )


class WholeWalks:
    """Those of a step in which every request is one whole chunk, so that each row is a node.

    The tables never move, so a CUDA graph finds each step's walks in them.
    """

    def __init__(self, width: int, max_tokens: int, max_chunks: int, device: torch.device) -> None:
        self._width = width
        self._rows = torch.arange(max_tokens, device=device)
        self._taps = self._rows.new_zeros(max_tokens, width)
        self._moves = self._rows.new_zeros(max_tokens, 3)
        self._sizes = self._rows.new_zeros(max_tokens)
        self._segments = self._rows.new_zeros(max_tokens, 3)
        self._starts = self._rows.new_zeros(max_chunks + 1)
        self._num_chunks = self._rows.new_zeros(1)

    def measure_stack(self, tree: TokenTree) -> int:
        """The states that a walk of it must hold at once."""
        return 1 + max(0, int(_plan(tree, 0, len(tree), self._width).levels[:, 1].max()))

    def write(self, chunks: list[TreeChunk], num_rows: int, num_chunks: int, depth: int) -> Walks:
        """Padded to so many rows and chunks, with a stack of `depth` states."""
        history = self._width - 1
        zeros = num_rows + num_chunks * history
        taps = np.full((num_rows, self._width), zeros)
        moves = np.column_stack([np.arange(num_rows), np.full((num_rows, 2), -1)])
        sizes, segments = np.ones(num_rows, np.int64), np.zeros((num_rows, 3), np.int64)
        starts = np.zeros(num_chunks + 1, np.int64)
        for index, chunk in enumerate(chunks):
            walk = _plan(chunk.request.tree, 0, chunk.stop, self._width)
            first = chunk.batch_row - chunk.num_context_rows
            stored = num_rows + index * history + np.arange(history)
            stored[: max(0, history - chunk.num_cached_keys)] = zeros
            places = np.concatenate([stored, np.arange(first, chunk.batch_end)])
            windows = sliding_window_view(places, self._width)
            taps[first : chunk.batch_row] = windows[: chunk.num_context_rows]
            taps[chunk.batch_row : chunk.batch_end] = places[chunk.num_context_rows + walk.taps]
            moves[chunk.batch_row : chunk.batch_end, 1:] = walk.levels
            sizes[first : chunk.batch_row] = chunk.batch_end - np.arange(first, chunk.batch_row)
            sizes[chunk.batch_row : chunk.batch_end] = walk.subtree_sizes
            if chunk.num_context_rows:
                # The stored state is at level 0, until the context's takes its place.
                moves[first, 1] = moves[chunk.batch_row - 1, 2] = 0
            chain = cut_run(first, chunk.batch_row, chunk.batch_row - 1)
            own = chain + (chunk.batch_row + walk.segments).tolist()
            starts[index + 1 :] = starts[index] + len(own)
            segments[starts[index] : starts[index + 1]] = own
        rows = self._rows[:num_rows]
        return Walks(
            input_rows=rows,
            tree_rows=rows,
            tree_nodes=rows,
            taps=async_tensor_h2d(taps, out=self._taps[:num_rows]),
            moves=async_tensor_h2d(moves, out=self._moves[:num_rows]),
            subtree_sizes=async_tensor_h2d(sizes, out=self._sizes[:num_rows]),
            segments=async_tensor_h2d(segments, out=self._segments[:num_rows]),
            starts=async_tensor_h2d(starts, out=self._starts[: len(starts)]),
            num_chunks=async_tensor_h2d(np.array([len(chunks)]), out=self._num_chunks),
            stack_depth=depth,
            resumed=[],
            unfinished={},
            is_whole=True,
        )


@lru_cache(maxsize=256)
def _plan(tree: TokenTree, start: int, stop: int, width: int) -> _Walk:
    history = width - 1
    nodes = np.concatenate([np.flatnonzero(tree.subtree_ends[:start] > start), range(start, stop)])
    parents = _find_parents(tree.depths[nodes].astype(np.int64))
    before = np.concatenate([np.arange(history) - 1, history + parents])
    taps = [history + np.arange(len(nodes))]
    for _ in range(history):
        taps.insert(0, before[taps[0]])
    ends = tree.subtree_ends[nodes]
    carried = np.concatenate([np.arange(history), history + np.flatnonzero(ends > stop)])
    subtree_ends = np.searchsorted(nodes, ends)
    return _Walk(
        taps=np.column_stack(taps),
        levels=_find_levels(parents, subtree_ends),
        subtree_sizes=subtree_ends - np.arange(len(nodes)),
        segments=cut_tree(parents, subtree_ends),
        carried=carried if stop < len(tree) else carried[:0],
    )


def _find_parents(depths: Indices) -> Indices:
    """The last earlier node that is one level up, or -1."""
    keys = depths * len(depths) + np.arange(len(depths))
    by_depth = np.argsort(keys)
    return np.where(depths, by_depth[np.searchsorted(keys[by_depth], keys - len(depths)) - 1], -1)


def _find_levels(parents: Indices, subtree_ends: Indices) -> Indices:
    """A node's state is saved only if a child of it comes later than the very next node."""
    is_loading = (parents < 0) | (parents != np.arange(len(parents)) - 1)
    saved = np.unique(parents[is_loading & (parents >= 0)])
    opened, closed = (
        np.bincount(own, minlength=len(parents) + 1) for own in (saved, subtree_ends[saved])
    )
    # On the path to each node, that node included. The last is the context's, and so 0.
    num_saved = np.cumsum(opened - closed)
    levels = np.full((len(parents), 2), -1)
    levels[is_loading, 0], levels[saved, 1] = num_saved[parents[is_loading]], num_saved[saved]
    return levels
