"""Attention for tree rows on a GPU, straight from vLLM's paged cache."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl
from vllm.utils.torch_utils import async_tensor_h2d

from tokentree import TokenTree
from treepass.batch import TreeChunk

# Query rows in a tile. The heads that share a KV head are packed as rows, so they share its loads.
_TILE_ROWS = 64


@dataclass(frozen=True)
class TreeTiles:
    """A step's tree rows, cut into the tiles that the kernel's programs take."""

    tiles: torch.Tensor
    subtree_ends: torch.Tensor
    block_table: torch.Tensor

    @classmethod
    def cut(cls, chunks: list[TreeChunk], block_table: torch.Tensor, group_size: int) -> Self:
        tiles = []
        tree_offsets: dict[TokenTree, int] = {}
        num_nodes = 0
        for chunk in chunks:
            tree = chunk.request.tree
            if tree not in tree_offsets:
                tree_offsets[tree] = num_nodes
                num_nodes += len(tree)
            tile = (
                chunk.batch_index,
                chunk.batch_row,
                chunk.request.context_len,
                chunk.start,
                chunk.stop,
                tree_offsets[tree],
            )
            num_rows = (chunk.stop - chunk.start) * group_size
            tiles += [(*tile, first_row) for first_row in range(0, num_rows, _TILE_ROWS)]
        ends = np.concatenate([tree.subtree_ends for tree in tree_offsets])
        device = block_table.device
        return cls(
            async_tensor_h2d(np.array(tiles, np.int32), device, torch.int32),
            async_tensor_h2d(ends, device, torch.int32),
            block_table,
        )


def attend_tree_rows(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    output: torch.Tensor,
    scale: float,
    tiles: TreeTiles,
) -> None:
    """Overwrite the tree rows of `output`, once this step's keys and values are in the cache.

    `query` and `output` are [tokens, heads, head], `kv_cache` [blocks, KV heads, block, 2 * head].
    """
    _, num_heads, head_size = query.shape
    _, num_kv_heads, block_size, _ = kv_cache.shape
    padded_head_size = max(16, triton.next_power_of_2(head_size))
    _tree_attention[len(tiles.tiles), num_kv_heads](
        query,
        kv_cache,
        output,
        tiles.tiles,
        tiles.subtree_ends,
        tiles.block_table,
        scale * math.log2(math.e),
        *query.stride()[:2],
        *output.stride()[:2],
        *kv_cache.stride()[:3],
        tiles.block_table.stride(0),
        GROUP_SIZE=num_heads // num_kv_heads,
        HEAD_SIZE=head_size,
        PADDED_HEAD_SIZE=padded_head_size,
        BLOCK_SIZE=block_size,
        TILE_ROWS=_TILE_ROWS,
        # Wide heads would not fit shared memory otherwise.
        TILE_KEYS=64 if padded_head_size * query.element_size() <= 256 else 16,
        num_stages=2,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _tree_attention(
    query: tl.tensor,
    kv_cache: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,
    subtree_ends: tl.tensor,
    block_table: tl.tensor,
    scale_log2: float,
    query_token_stride: int,
    query_head_stride: int,
    output_token_stride: int,
    output_head_stride: int,
    cache_block_stride: int,
    cache_head_stride: int,
    cache_slot_stride: int,
    block_table_stride: int,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * 7
    blocks = block_table + tl.load(tile) * block_table_stride
    batch_row = tl.load(tile + 1)
    context_len = tl.load(tile + 2)
    start = tl.load(tile + 3)
    stop = tl.load(tile + 4)
    ends = subtree_ends + tl.load(tile + 5)
    rows = tl.load(tile + 6) + tl.arange(0, TILE_ROWS)

    kv_head = tl.program_id(1).to(tl.int64)
    nodes = start + rows // GROUP_SIZE
    tokens = (batch_row + rows // GROUP_SIZE).to(tl.int64)[:, None]
    heads = (kv_head * GROUP_SIZE + rows % GROUP_SIZE)[:, None]
    dims = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    is_row = (nodes < stop)[:, None] & (dims < HEAD_SIZE)
    q = tl.load(query + tokens * query_token_stride + heads * query_head_stride + dims, is_row, 0.0)

    # A running softmax. The maximum starts finite, as a row may see no key of a whole tile.
    best = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    result = tl.zeros([TILE_ROWS, PADDED_HEAD_SIZE], tl.float32)
    num_keys = context_len + tl.minimum(tl.max(nodes) + 1, stop)
    for first_key in range(0, num_keys, TILE_KEYS):
        keys = first_key + tl.arange(0, TILE_KEYS)
        is_key = keys < num_keys
        block = tl.load(blocks + keys // BLOCK_SIZE, is_key, 0).to(tl.int64)
        slot = block * cache_block_stride + keys % BLOCK_SIZE * cache_slot_stride
        entries = kv_cache + kv_head * cache_head_stride + slot[:, None] + dims
        is_entry = is_key[:, None] & (dims < HEAD_SIZE)
        k = tl.load(entries, is_entry, 0.0)
        v = tl.load(entries + HEAD_SIZE, is_entry, 0.0)

        # Context keys are nodes below zero whose subtree is everything.
        key_nodes = keys - context_len
        key_ends = tl.load(ends + key_nodes, is_key & (key_nodes >= 0), stop)
        sees = (key_nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < key_ends[None, :])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        scores = tl.where(sees, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")
        best = new_best

    result /= tl.where(nodes < stop, total, 1.0)[:, None]
    tl.store(
        output + tokens * output_token_stride + heads * output_head_stride + dims, result, is_row
    )
