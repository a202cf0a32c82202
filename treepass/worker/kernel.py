"""Attention for tree rows on a GPU, straight from vLLM's paged cache."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from vllm.utils.torch_utils import async_tensor_h2d

from tokentree import TokenTree
from treepass.worker.batch import TreeChunk

# Query rows in a tile. The heads that share a KV head are packed as rows, so they share its loads.
_TILE_ROWS = 64
_TILE_FIELDS = 7


class TreeTiles:
    """A step's tree rows, cut into the tiles that the kernel's programs take.

    The table never moves, so a CUDA graph that holds the kernel finds each step's rows in it.
    """

    def __init__(self, block_table: torch.Tensor, group_size: int, max_tokens: int) -> None:
        self.block_table, self._group_size = block_table, group_size
        max_tiles = max_tokens * group_size // _TILE_ROWS + len(block_table)
        self.table = block_table.new_zeros(1 + max_tiles * _TILE_FIELDS, dtype=torch.int64)
        """The number of tiles, and then each one's fields."""
        self._subtree_ends: dict[TokenTree, torch.Tensor] = {}

    def cut(self, chunks: list[TreeChunk]) -> None:
        trees = list(dict.fromkeys(chunk.request.tree for chunk in chunks))
        if set(trees) != self._subtree_ends.keys():
            self._subtree_ends = _copy_subtree_ends(trees, self.table.device)
        fields: list[int] = []
        for chunk in chunks:
            tile = (
                chunk.batch_index,
                chunk.batch_row,
                chunk.request.context_len,
                chunk.start,
                chunk.stop,
                self._subtree_ends[chunk.request.tree].data_ptr(),
            )
            for first_row in range(0, (chunk.stop - chunk.start) * self._group_size, _TILE_ROWS):
                fields += [*tile, first_row]
        table = np.array([len(fields) // _TILE_FIELDS, *fields], np.int64)
        async_tensor_h2d(table, out=self.table[: len(table)])


def _copy_subtree_ends(
    trees: list[TokenTree], device: torch.device
) -> dict[TokenTree, torch.Tensor]:
    if not trees:
        return {}
    ends = async_tensor_h2d(np.concatenate([t.subtree_ends for t in trees]), device, torch.int32)
    return dict(zip(trees, ends.split([len(tree) for tree in trees]), strict=True))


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
    num_tokens, num_heads, head_size = query.shape
    _, num_kv_heads, block_size, _ = kv_cache.shape
    padded_head_size = max(16, triton.next_power_of_2(head_size))
    group_size = num_heads // num_kv_heads
    # The grid depends on the shapes alone, as a CUDA graph needs. Programs share out the tiles.
    _tree_attention[triton.cdiv(num_tokens * group_size, _TILE_ROWS), num_kv_heads](
        query,
        kv_cache,
        output,
        tiles.table,
        tiles.block_table,
        scale * math.log2(math.e),
        *query.stride()[:2],
        *output.stride()[:2],
        *kv_cache.stride()[:3],
        tiles.block_table.stride(0),
        GROUP_SIZE=group_size,
        HEAD_SIZE=head_size,
        PADDED_HEAD_SIZE=padded_head_size,
        BLOCK_SIZE=block_size,
        TILE_FIELDS=_TILE_FIELDS,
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
    table: tl.tensor,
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
    TILE_FIELDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1).to(tl.int64)
    for number in range(tl.program_id(0), tl.load(table).to(tl.int32), tl.num_programs(0)):
        tile = table + 1 + number * TILE_FIELDS
        blocks = block_table + tl.load(tile) * block_table_stride
        batch_row = tl.load(tile + 1).to(tl.int32)
        context_len = tl.load(tile + 2).to(tl.int32)
        start = tl.load(tile + 3).to(tl.int32)
        stop = tl.load(tile + 4).to(tl.int32)
        ends = tl.load(tile + 5).to(tl.pointer_type(tl.int32))
        rows = tl.load(tile + 6).to(tl.int32) + tl.arange(0, TILE_ROWS)

        nodes = start + rows // GROUP_SIZE
        tokens = (batch_row + rows // GROUP_SIZE).to(tl.int64)[:, None]
        heads = (kv_head * GROUP_SIZE + rows % GROUP_SIZE)[:, None]
        dims = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
        is_row = (nodes < stop)[:, None] & (dims < HEAD_SIZE)
        q = tl.load(
            query + tokens * query_token_stride + heads * query_head_stride + dims, is_row, 0.0
        )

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
            output + tokens * output_token_stride + heads * output_head_stride + dims,
            result,
            is_row,
        )
