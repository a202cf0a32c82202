"""Gated delta nets on trees of a few long branches, as a trained format's are.

A walk takes such a tree's thousands of rows one at a time. vLLM's own scan takes 64 at once, so it
is quicker even though it must read each path from its start.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.third_party.flash_linear_attention.ops import fused_post_conv_prep, index
from vllm.third_party.flash_linear_attention.ops.utils import FLA_CHUNK_SIZE
from vllm.utils.torch_utils import async_tensor_h2d

# Bounds the scan's memory, which vLLM's profile does not see.
_MAX_READS_PER_NODE = 2
# The others need metadata of their own.
_BACKENDS = "triton", "flashinfer"


class Paths(NamedTuple):
    """A step's walks as plain sequences, each from its chunk's stored state to a leaf."""

    nodes: Tensor
    """Those of every path, in turn."""
    starts: Tensor
    chunks: Tensor
    """Of each path."""
    places: Tensor
    """Where `nodes` first has each node that is a row of the step."""
    rows: Tensor
    """Of those."""
    blocks: Tensor
    block_offsets: Tensor
    """How vLLM's scan cuts the paths."""

    @classmethod
    def of(
        cls, moves: NDArray[np.int64], starts: NDArray[np.int64], device: torch.device
    ) -> Self | None:
        """From the tables of `Walks`. None if the paths would repeat too much."""
        firsts = np.flatnonzero(moves[: starts[-1], 1] >= 0)
        is_first_of_chunk, paths, places = np.isin(firsts, starts), [], []
        stack: dict[int, NDArray[np.int64]] = {}
        num_reads = 0
        for first, end, is_new in zip(
            firsts, [*firsts[1:], starts[-1]], is_first_of_chunk, strict=True
        ):
            if is_new:
                stack = {0: np.empty(0, np.int64)}
            ancestors = stack[moves[first, 1]]
            paths.append(path := np.concatenate([ancestors, np.arange(first, end)]))
            places.append(num_reads + np.arange(len(ancestors), len(path)))
            if (num_reads := num_reads + len(path)) > _MAX_READS_PER_NODE * starts[-1]:
                return None
            for node in np.flatnonzero(moves[first:end, 2] >= 0):
                stack[moves[first + node, 2]] = path[: len(ancestors) + node + 1]

        rows = moves[: starts[-1], 0]
        path_starts = torch.tensor(np.cumsum([0, *map(len, paths)]), dtype=torch.int32)
        tables = (
            np.concatenate(paths),
            path_starts,
            np.searchsorted(starts, firsts, "right") - 1,
            np.concatenate(places)[rows >= 0],
            rows[rows >= 0],
            index.prepare_chunk_indices(path_starts, FLA_CHUNK_SIZE),
            index.prepare_chunk_offsets(path_starts, FLA_CHUNK_SIZE),
        )
        return cls(*(async_tensor_h2d(table, device) for table in tables))


def can_scan_paths(layer: Any, output: Tensor) -> bool:
    return output.is_cuda and layer.gdn_prefill_backend in _BACKENDS


def scan_paths(
    layer: Any, mixed: Tensor, gates: Tensor, paths: Paths, slots: Tensor, output: Tensor
) -> None:
    """`mixed` and `gates` have a row for each node. A slot of -1 is a state of zeros."""
    b, a = (own[paths.nodes] for own in gates.to(mixed.dtype).chunk(2, 1))
    sizes = layer.num_k_heads // layer.tp_size, layer.head_k_dim, layer.head_v_dim
    inputs = fused_post_conv_prep(
        mixed[paths.nodes], a, b, layer.A_log, layer.dt_bias, *sizes, beta_scale=layer.beta_scale
    )
    slots = slots[paths.chunks]
    states = layer.kv_cache[1][slots.clamp(min=0)].masked_fill_(slots[:, None, None, None] < 0, 0)
    # As the stock layer calls it, so that no other kernels are compiled.
    scanned, _ = layer.chunk_gated_delta_rule(
        *(own[None] for own in inputs),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=paths.starts,
        chunk_indices=paths.blocks,
        chunk_offsets=paths.block_offsets,
        use_qk_l2norm_in_kernel=False,
    )
    output[paths.rows] = scanned[0, paths.places]
