"""The scan along a tree's paths, on a GPU.

It is the chunked form of the delta rule and of Mamba 2, with a mask of ancestors in place of the
causal one. `_weigh` finds how the nodes of each segment act on one another, which needs no state.
`_scan` then carries the state from segment to segment, in a few matrix products each.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treepass.worker.layers.card import describe_card, pad_size
from treepass.worker.layers.recurrence import ScanInputs
from treepass.worker.layers.segments import SEGMENT_NODES
from treepass.worker.layers.walk import Walks

# A program holds this much of a head's state, in registers.
_STATE_TILE = 8192
# As many as a multiprocessor's registers hold.
_WEIGHERS_PER_CORE, _SCANNERS_PER_CORE = 8, 2
# Bounds the stacks, which vLLM's memory profile does not see. Deep ones get fewer programs.
_STACK_BYTES = 128 * 2**20


class _Tile(NamedTuple):
    num_values: int
    num_stages: int
    num_weighing_warps: int


def _choose_tile(key_size: int, value_size: int, dtype: torch.dtype) -> _Tile:
    # Products in float32 take far more registers and shared memory, and on a T4 all are.
    if dtype == torch.float32 or describe_card().capability < 80:
        return _Tile(16, 1, 8)
    return _Tile(pad_size(min(value_size, _STATE_TILE // key_size)), 2, 1)


def scan(inputs: ScanInputs, walks: Walks, states: Tensor, slots: Tensor, output: Tensor) -> None:
    """Write the nodes' rows of `output`. Each chunk starts from its slot, or with -1, from zeros.

    `states` is [blocks, heads, value, key], and `output` [tokens, heads, value].
    """
    _, num_heads, value_size, key_size = states.shape
    num_nodes, num_cores = len(walks.taps), describe_card().num_cores
    tile = _choose_tile(key_size, value_size, inputs.key.dtype)
    weights = inputs.key.new_empty(num_nodes, num_heads, 2, SEGMENT_NODES)
    gains = inputs.rate.new_empty(num_nodes, num_heads, 4)
    shared = {
        "query": inputs.query,
        "key": inputs.key,
        "starts": walks.starts,
        "segments": walks.segments,
        "subtree_sizes": walks.subtree_sizes,
        "weights": weights,
        "gains": gains,
        "num_chunks": walks.num_chunks,
        "node_stride": inputs.value.stride(0),
        "NUM_HEADS": num_heads,
        "GROUP_SIZE": num_heads // inputs.key.shape[1],
        "KEY_SIZE": key_size,
        "PADDED_KEY_SIZE": pad_size(key_size),
        "SEGMENT": SEGMENT_NODES,
        "IS_DELTA_RULE": inputs.is_delta_rule,
    }
    # A CUDA graph needs fixed grids, so programs share out the work that the tables list.
    _weigh[(_WEIGHERS_PER_CORE * num_cores,)](
        log_decay=inputs.log_decay,
        rate=inputs.rate,
        LEVELS=SEGMENT_NODES.bit_length() - 1,
        num_warps=tile.num_weighing_warps,
        num_stages=1,
        **shared,
    )
    stack_shape = walks.stack_depth, tile.num_values, pad_size(key_size)
    num_stacks = max(1, _STACK_BYTES // (4 * math.prod(stack_shape)))
    num_programs = min(_SCANNERS_PER_CORE * num_cores, num_stacks)
    stacks = states.new_empty(num_programs, *stack_shape, dtype=torch.float32)
    _scan[(num_programs,)](
        value=inputs.value,
        states=states,
        slots=slots,
        moves=walks.moves,
        stacks=stacks,
        output=output,
        state_stride=states.stride(0),
        stack_stride=stacks.stride(0),
        output_stride=output.stride(0),
        VALUE_SIZE=value_size,
        TILE_VALUES=tile.num_values,
        STAGES=tile.num_stages,
        **shared,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _weigh(
    query: tl.tensor,
    key: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    starts: tl.tensor,
    segments: tl.tensor,
    subtree_sizes: tl.tensor,
    weights: tl.tensor,
    gains: tl.tensor,
    num_chunks: tl.tensor,
    node_stride: int,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    LEVELS: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
) -> None:
    """A node has two rows of `weights`, over its segment: one for its output, and one for its
    write to the state. Its `gains` are the decay since the segment's start, the factors of its
    query and its key on that state, and the factor of its write at the exit."""
    places, keys = tl.arange(0, SEGMENT), tl.arange(0, PADDED_KEY_SIZE)[None, :]
    rows, columns = places[:, None], places[None, :]
    num_tiles = tl.load(starts + tl.load(num_chunks)).to(tl.int32) * NUM_HEADS
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        head = tile % NUM_HEADS
        start, end, exit_ = _load_segment(segments, tile // NUM_HEADS)
        nodes = start + places.to(tl.int64)
        is_node, entries = nodes < end, nodes * NUM_HEADS + head
        dims = nodes[:, None] * node_stride + head // GROUP_SIZE * KEY_SIZE + keys
        is_dim = is_node[:, None] & (keys < KEY_SIZE)
        q, k = tl.load(query + dims, is_dim, 0.0), tl.load(key + dims, is_dim, 0.0)
        rates = tl.load(rate + entries, is_node, 0.0)
        sizes = tl.load(subtree_sizes + nodes, is_node, 1).to(tl.int32)
        sees = (columns <= rows) & (rows < columns + sizes[None, :])
        log_decays = tl.load(log_decay + entries, is_node, 0.0)
        totals = tl.sum(tl.where(sees, log_decays[None, :], 0.0), 1)
        decays = tl.exp(tl.where(sees, totals[:, None] - totals[None, :], float("-inf")))

        own_weights = weights + entries[:, None] * 2 * SEGMENT + columns
        if IS_DELTA_RULE:
            # Queries and keys stay as they are, and their norms go into the factors.
            overlaps, is_own = _dot(k, tl.trans(k)), rows == columns
            q_scales = _invert_norms(_dot(q, tl.trans(q)), is_own) * KEY_SIZE**-0.5
            k_scales = _invert_norms(overlaps, is_own)
            decays *= k_scales[None, :]
            overlaps *= decays * (rates * k_scales)[:, None]
            writes = _invert(overlaps, rows, columns, LEVELS, k.dtype) * rates[None, :]
            tl.store(own_weights + SEGMENT, writes, is_node[:, None])
            tl.store(gains + entries * 4 + 2, tl.exp(totals) * k_scales, is_node)
        else:
            q_scales = tl.full([SEGMENT], 1.0, tl.float32)
            decays *= rates[None, :]
        reads = _dot(q, tl.trans(k)) * decays * q_scales[:, None]
        tl.store(own_weights, reads, is_node[:, None])
        is_exit = rows == tl.minimum(exit_ - start, SEGMENT - 1)
        tl.store(gains + entries * 4, tl.exp(totals), is_node)
        tl.store(gains + entries * 4 + 1, tl.exp(totals) * q_scales, is_node)
        tl.store(gains + entries * 4 + 3, tl.sum(tl.where(is_exit, decays, 0.0), 0), is_node)


@triton.jit  # type: ignore[untyped-decorator]
def _invert(
    overlaps: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LEVELS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Of the identity plus what lies below the diagonal, by joining diagonal blocks in pairs.

    No entry grows on the way, as it would in a power series, so float16 holds them all.
    """
    narrow: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    overlaps = tl.where(columns < rows, overlaps, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -overlaps, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, overlaps, 0.0).to(narrow)
        blocks = inverse.to(narrow)
        inverse -= _dot(_dot(blocks, corners), blocks)
    return inverse


@triton.jit  # type: ignore[untyped-decorator]
def _scan(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    segments: tl.tensor,
    moves: tl.tensor,
    subtree_sizes: tl.tensor,
    weights: tl.tensor,
    gains: tl.tensor,
    stacks: tl.tensor,
    output: tl.tensor,
    num_chunks: tl.tensor,
    node_stride: int,
    state_stride: int,
    stack_stride: int,
    output_stride: int,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    SEGMENT: tl.constexpr,
    STAGES: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
) -> None:
    """Nodes are columns here. So each product's result is the next one's left side, which can
    stay in registers."""
    tiles_per_head: tl.constexpr = (VALUE_SIZE + TILE_VALUES - 1) // TILE_VALUES
    level_stride: tl.constexpr = TILE_VALUES * PADDED_KEY_SIZE
    places, keys = tl.arange(0, SEGMENT), tl.arange(0, PADDED_KEY_SIZE)[None, :]
    stack = stacks + tl.program_id(0).to(tl.int64) * stack_stride
    stack += tl.arange(0, TILE_VALUES)[:, None] * PADDED_KEY_SIZE + keys
    num_tiles = tl.load(num_chunks).to(tl.int32) * NUM_HEADS * tiles_per_head
    # Programs that would be idle form more lanes. Each lane scans all the runs that others descend
    # from, and its share of the rest.
    num_lanes = tl.maximum(tl.num_programs(0) // tl.maximum(num_tiles, 1), 1)
    for work in range(tl.program_id(0), num_lanes * num_tiles, tl.num_programs(0)):
        lane, tile = work // num_tiles, work % num_tiles
        chunk, head = tile // tiles_per_head // NUM_HEADS, tile // tiles_per_head % NUM_HEADS
        values = (tile % tiles_per_head * TILE_VALUES + tl.arange(0, TILE_VALUES))[:, None]
        is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
        key_dims, value_dims = head // GROUP_SIZE * KEY_SIZE + keys, head * VALUE_SIZE + values
        slot = tl.load(slots + chunk).to(tl.int64)
        stored = states + slot * state_stride + value_dims * KEY_SIZE + keys
        tl.store(stack, tl.load(stored, is_value & is_key & (slot >= 0), 0.0))

        state, num_leaves = tl.zeros(stack.shape, tl.float32), 0
        segment, end_segment = tl.load(starts + chunk), tl.load(starts + chunk + 1)
        while segment < end_segment:
            first, end, exit_ = _load_segment(segments, segment)
            segment += tl.cdiv(end - first, SEGMENT)
            load_level, save_level = tl.load(moves + 3 * first + 1), tl.load(moves + 3 * exit_ + 2)
            is_leaf = tl.load(subtree_sizes + exit_) == 1
            num_leaves += is_leaf.to(tl.int32)
            if ~is_leaf | (num_leaves % num_lanes == lane):
                tl.debug_barrier()
                if load_level >= 0:
                    state = tl.load(stack + load_level * level_stride)
                for start in tl.range(first, end, SEGMENT, num_stages=STAGES):
                    nodes = start + places.to(tl.int64)
                    is_row, is_column = (nodes < end)[:, None], (nodes < end)[None, :]
                    entries = nodes * NUM_HEADS + head
                    own_weights = weights + entries[:, None] * 2 * SEGMENT + places[None, :]
                    own_gains = gains + entries[None, :] * 4
                    dims = nodes[:, None] * node_stride + key_dims
                    q = tl.load(query + dims, is_row & is_key, 0.0)
                    k = tl.load(key + dims, is_row & is_key, 0.0)
                    own_values = value + nodes[None, :] * node_stride + value_dims
                    writes = tl.load(own_values, is_value & is_column, 0.0)
                    if IS_DELTA_RULE:
                        known = _dot(state, tl.trans(k)) * tl.load(own_gains + 2, is_column, 0.0)
                        solver = tl.load(own_weights + SEGMENT, is_row, 0.0)
                        writes = _dot(writes - known, tl.trans(solver))
                    results = _dot(state, tl.trans(q)) * tl.load(own_gains + 1, is_column, 0.0)
                    results += _dot(writes, tl.trans(tl.load(own_weights, is_row, 0.0)))
                    rows = tl.load(moves + 3 * nodes[None, :], is_column, -1)
                    outputs = output + rows * output_stride + value_dims
                    tl.store(outputs, results, is_value & (rows >= 0))

                    last = tl.minimum(exit_, start + SEGMENT - 1)
                    state *= tl.load(gains + (last * NUM_HEADS + head) * 4)
                    state += _dot(writes * tl.load(own_gains + 3, is_column, 0.0), k)
                if save_level >= 0:
                    tl.store(stack + save_level * level_stride, state)


@triton.jit  # type: ignore[untyped-decorator]
def _load_segment(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    own = segments + 3 * index
    return tl.load(own).to(tl.int32), tl.load(own + 1).to(tl.int32), tl.load(own + 2).to(tl.int32)


@triton.jit  # type: ignore[untyped-decorator]
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit  # type: ignore[untyped-decorator]
def _invert_norms(products: tl.tensor, is_diagonal: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(tl.where(is_diagonal, products, 0.0), 1) + 1e-6)
