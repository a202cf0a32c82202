"""Attention under a tree mask on a GPU, straight from vLLM's paged cache."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treepass.worker.layers.card import describe_card, pad_size
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import TILE_FIELDS, TreeTiles


class PagedCache(NamedTuple):
    entries: Tensor
    """[blocks, KV heads, block, key + value]"""
    block_table: Tensor
    query_scale: Tensor
    """What FP8 numbers are multiplied by: one number, or one for each KV head. So are the next."""
    key_scale: Tensor
    value_scale: Tensor


class Tile(NamedTuple):
    num_rows: int
    num_keys: int


@cache
def choose_tile(head_size: int, dtype: torch.dtype) -> Tile:
    """The largest whose queries, with two stages of keys and values, fit the shared memory."""
    padded_size = pad_size(head_size)
    capability, shared_bytes, _ = describe_card()
    # A T4 has no 16-bit products in Triton, so it holds every operand in float32.
    capacity = shared_bytes // (padded_size * (dtype.itemsize if capability >= 80 else 4))
    tiles = [Tile(64, 32), Tile(32, 32), Tile(32, 16)]
    fitting = (
        tile
        for tile in tiles
        # The second bound is for the registers that hold the result.
        if tile.num_rows + 4 * tile.num_keys < capacity and tile.num_rows * padded_size <= 2**14
    )
    return next(fitting, Tile(16, 16))


def attend_tree(
    query: Tensor,
    cache: PagedCache,
    output: Tensor,
    settings: AttentionSettings,
    tiles: TreeTiles,
    log_sums: Tensor | None = None,
) -> None:
    """Write the tiles' rows of `output`, once this step's keys and values are in the cache.

    `query` and `output` are [tokens, heads, head]. With `log_sums`, `output` holds each row's
    attention to all but the keys that `count_hidden_keys` hid, and those are added.
    """
    num_tokens, _, key_size = query.shape
    value_size = output.shape[2]
    _, num_kv_heads, block_size, _ = cache.entries.shape
    group_size, tile_rows, _ = tiles.tiling
    # Older cards have no FP8 type, so the kernel decodes bytes.
    is_query_fp8 = query.element_size() == 1
    entries = cache.entries.view(torch.uint8) if settings.fp8_dtype else cache.entries
    # The grid depends on the shapes alone, as a CUDA graph needs. Programs share out the tiles.
    _attend[triton.cdiv(num_tokens * group_size, tile_rows), num_kv_heads](
        query.view(torch.uint8) if is_query_fp8 else query,
        entries,
        output,
        tiles.table,
        cache.block_table,
        log_sums,
        settings.sinks,
        settings.alibi_slopes,
        cache.query_scale if is_query_fp8 else None,
        cache.key_scale if settings.fp8_dtype else None,
        cache.value_scale if settings.fp8_dtype else None,
        settings.scale,
        *query.stride()[:2],
        *output.stride()[:2],
        *entries.stride()[:3],
        cache.block_table.stride(0),
        0 if log_sums is None else log_sums.stride(0),
        WINDOW=settings.window,
        CHUNK_SIZE=settings.chunk_size,
        SOFT_CAP=settings.soft_cap,
        IS_E5M2=settings.fp8_dtype == torch.float8_e5m2,
        QUERY_SCALE_STRIDE=int(cache.query_scale.numel() > 1),
        CACHE_SCALE_STRIDE=int(cache.key_scale.numel() > 1),
        GROUP_SIZE=group_size,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        PADDED_KEY_SIZE=pad_size(key_size),
        PADDED_VALUE_SIZE=pad_size(value_size),
        BLOCK_SIZE=block_size,
        TILE_FIELDS=TILE_FIELDS,
        TILE_ROWS=tile_rows,
        TILE_KEYS=choose_tile(max(key_size, value_size), output.dtype).num_keys,
        num_stages=2,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _load(
    pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, IS_E5M2: tl.constexpr
) -> tl.tensor:
    numbers = tl.load(pointers, mask, 0)
    if numbers.dtype == tl.uint8:
        bits = numbers.to(tl.uint16)
        if IS_E5M2:
            numbers = (bits << 8).to(tl.float16, bitcast=True)
        else:
            # The same bits in float16's fields, whose exponent's bias is larger by 8.
            numbers = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return numbers.to(dtype)


@triton.jit(do_not_specialize=["log_sums_stride"])  # type: ignore[untyped-decorator]
def _attend(
    query: tl.tensor,
    entries: tl.tensor,
    output: tl.tensor,
    table: tl.tensor,
    block_table: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    alibi_slopes: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    scale: float,
    query_token_stride: int,
    query_head_stride: int,
    output_token_stride: int,
    output_head_stride: int,
    cache_block_stride: int,
    cache_head_stride: int,
    cache_slot_stride: int,
    block_table_stride: int,
    log_sums_stride: int,
    WINDOW: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    IS_E5M2: tl.constexpr,
    QUERY_SCALE_STRIDE: tl.constexpr,
    CACHE_SCALE_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = output.dtype.element_ty
    kv_head = tl.program_id(1).to(tl.int64)
    key_dims = tl.arange(0, PADDED_KEY_SIZE)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    value_factor = 1.0
    if query_scale is not None:
        scale *= tl.load(query_scale + kv_head * QUERY_SCALE_STRIDE)
    if key_scale is not None:
        scale *= tl.load(key_scale + kv_head * CACHE_SCALE_STRIDE)
        value_factor = tl.load(value_scale + kv_head * CACHE_SCALE_STRIDE)

    for number in range(tl.program_id(0), tl.load(table).to(tl.int32), tl.num_programs(0)):
        tile = table + 1 + number * TILE_FIELDS
        blocks = block_table + tl.load(tile) * block_table_stride
        batch_row = tl.load(tile + 1).to(tl.int32)
        context_len = tl.load(tile + 2).to(tl.int32)
        start = tl.load(tile + 3).to(tl.int32)
        stop = tl.load(tile + 4).to(tl.int32)
        ends = tl.load(tile + 5).to(tl.pointer_type(tl.int32))
        tree_len = tl.load(tile + 6)
        depths = ends + tree_len
        num_hidden_keys = tl.load(tile + 7).to(tl.int32)
        rows = tl.load(tile + 8).to(tl.int32) + tl.arange(0, TILE_ROWS)

        # The context's tokens are nodes below zero, whose subtree is everything.
        nodes = start + rows // GROUP_SIZE
        is_row = nodes < stop
        tokens = (batch_row + rows // GROUP_SIZE).to(tl.int64)
        heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
        queries = query + (tokens * query_token_stride + heads * query_head_stride)[:, None]
        outputs = output + (tokens * output_token_stride + heads * output_head_stride)[:, None]
        is_output = is_row[:, None] & (value_dims < VALUE_SIZE)
        q = _load(queries + key_dims, is_row[:, None] & (key_dims < KEY_SIZE), dtype, False)

        # A running softmax. The maximum starts finite, as a row may see no key of a whole tile.
        best = tl.full([TILE_ROWS], -1e30, tl.float32)
        total = tl.zeros([TILE_ROWS], tl.float32)
        result = tl.zeros([TILE_ROWS, PADDED_VALUE_SIZE], tl.float32)
        if sinks is not None:
            best, total = tl.load(sinks + heads).to(tl.float32), total + 1

        # Each row sees positions from its `oldest` on.
        positions = context_len + tl.load(depths + nodes, is_row & (nodes >= 0), 0)
        oldest = tl.zeros([TILE_ROWS], tl.int32)
        if WINDOW is not None:
            oldest = tl.maximum(positions - WINDOW + 1, 0)
        if CHUNK_SIZE is not None:
            oldest = positions // CHUNK_SIZE * CHUNK_SIZE
        if log_sums is not None:
            # Here distance does not matter, and keys count by their place in the cache.
            has_older = is_row & (num_hidden_keys > 0) & (context_len + nodes >= num_hidden_keys)
            oldest = tl.where(has_older, context_len + nodes - num_hidden_keys + 1, 0)
            best = tl.load(log_sums + heads * log_sums_stride + tokens, has_older, best)
            total = tl.where(has_older, 1.0, total)
            older = tl.load(outputs + value_dims, is_output & has_older[:, None], 0.0)
            result = older.to(tl.float32) / value_factor

        num_keys = context_len + tl.minimum(tl.max(nodes) + 1, stop)
        oldest_key = tl.min(tl.where(is_row, oldest, num_keys))
        # The keys of other branches, which no row of the tile sees.
        first_node = tl.min(nodes)
        gap_start = context_len + tl.load(depths + tree_len + first_node, first_node >= 0, 0)
        gap_end = gap_start + tl.load(depths + 2 * tree_len + first_node, first_node >= 0, 0)
        gap_start = tl.maximum(gap_start, oldest_key)
        gap_len = tl.maximum(gap_end - gap_start, 0)
        for first_key in range(oldest_key, num_keys - gap_len, TILE_KEYS):
            keys = first_key + tl.arange(0, TILE_KEYS)
            keys += tl.where(keys >= gap_start, gap_len, 0)
            is_key = keys < num_keys
            block = tl.load(blocks + keys // BLOCK_SIZE, is_key, 0).to(tl.int64)
            slot = block * cache_block_stride + keys % BLOCK_SIZE * cache_slot_stride
            entry = entries + kv_head * cache_head_stride + slot[:, None]
            k = _load(entry + key_dims, is_key[:, None] & (key_dims < KEY_SIZE), dtype, IS_E5M2)
            is_value = is_key[:, None] & (value_dims < VALUE_SIZE)
            v = _load(entry + KEY_SIZE + value_dims, is_value, dtype, IS_E5M2)

            key_nodes = keys - context_len
            is_tree_key = is_key & (key_nodes >= 0)
            key_ends = tl.load(ends + key_nodes, is_tree_key, stop)
            key_positions = keys
            if log_sums is None:
                key_positions = context_len + tl.load(depths + key_nodes, is_tree_key, key_nodes)
            sees = (key_nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < key_ends[None, :])
            sees &= key_positions[None, :] >= oldest[:, None]

            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFT_CAP is not None:
                scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)  # a tanh
            if alibi_slopes is not None:
                distances = positions[:, None] - key_positions[None, :]
                scores -= tl.load(alibi_slopes + heads)[:, None] * distances
            scores = tl.where(sees, scores, float("-inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            weights = tl.exp(scores - new_best[:, None])
            decay = tl.exp(best - new_best)
            total = total * decay + tl.sum(weights, 1)
            result = tl.dot(weights.to(dtype), v, result * decay[:, None], input_precision="ieee")
            best = new_best

        result *= (value_factor / tl.where(is_row, total, 1.0))[:, None]
        tl.store(outputs + value_dims, result, is_output)
