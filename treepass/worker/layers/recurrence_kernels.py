"""The convolution and the scan along a tree's paths, on a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treepass.worker.layers.recurrence import RecurrenceKernels, ScanInputs
from treepass.worker.layers.walk import Walks

_CONV_NODES, _CONV_CHANNELS = 16, 256
# A program holds this much of a head's state, in the registers of one warp.
_STATE_TILE = 2048
_KEY_RUN = 32
# A few walks leave most of the device idle, so more programs each take less.
_FEW_NODES, _SMALL_STATE_TILE = 512, 512
# Bounds the stacks, which vLLM's memory profile does not see. Deep ones get fewer programs.
_STACK_BYTES = 128 * 2**20


def convolve(
    inputs: Tensor, walks: Walks, weight: Tensor, bias: Tensor | None, has_silu: bool
) -> Tensor:
    num_nodes, (num_channels, width) = len(walks.taps), weight.shape
    output = inputs.new_empty(num_nodes, num_channels)
    _convolve[triton.cdiv(num_nodes, _CONV_NODES), triton.cdiv(num_channels, _CONV_CHANNELS)](
        inputs,
        walks.taps,
        weight,
        bias,
        output,
        num_nodes,
        num_channels,
        inputs.stride(0),
        WIDTH=width,
        HAS_SILU=has_silu,
        TILE_NODES=_CONV_NODES,
        TILE_CHANNELS=_CONV_CHANNELS,
    )
    return output


def scan(inputs: ScanInputs, walks: Walks, states: Tensor, slots: Tensor, output: Tensor) -> None:
    """Write the nodes' rows of `output`. Each chunk starts from its slot, or with -1, from zeros.

    `states` is [blocks, heads, value, key], and `output` [tokens, heads, value].
    """
    _, num_heads, value_size, key_size = states.shape
    padded_key_size = triton.next_power_of_2(key_size)
    state_tile = _STATE_TILE if len(walks.taps) > _FEW_NODES else _SMALL_STATE_TILE
    tile_values = min(max(1, state_tile // padded_key_size), triton.next_power_of_2(value_size))
    num_tiles = len(slots) * num_heads * triton.cdiv(value_size, tile_values)
    num_programs = min(num_tiles, max(1, _STACK_BYTES // (4 * state_tile * walks.stack_depth)))
    stacks = states.new_empty(
        num_programs, walks.stack_depth, tile_values, padded_key_size, dtype=torch.float32
    )
    _scan[(num_programs,)](
        inputs.query,
        inputs.key,
        inputs.value,
        inputs.log_decay,
        inputs.rate,
        states,
        slots,
        walks.moves,
        walks.starts,
        stacks,
        output,
        num_tiles,
        inputs.value.stride(0),
        states.stride(0),
        stacks.stride(0),
        output.stride(0),
        NUM_HEADS=num_heads,
        GROUP_SIZE=num_heads // inputs.key.shape[1],
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        PADDED_KEY_SIZE=padded_key_size,
        KEY_RUN=min(_KEY_RUN, padded_key_size),
        TILE_VALUES=tile_values,
        IS_DELTA_RULE=inputs.is_delta_rule,
        num_warps=1,
    )


TRITON_KERNELS = RecurrenceKernels(convolve, scan)


@triton.jit(do_not_specialize=["num_nodes"])  # type: ignore[untyped-decorator]
def _convolve(
    inputs: tl.tensor,
    taps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    num_nodes: int,
    num_channels: int,
    input_stride: int,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    TILE_NODES: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    nodes = (tl.program_id(0).to(tl.int64) * TILE_NODES + tl.arange(0, TILE_NODES))[:, None]
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    is_node, is_channel = nodes < num_nodes, channels < num_channels
    total = tl.zeros([TILE_NODES, TILE_CHANNELS], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, 0.0).to(tl.float32)
    for tap in tl.static_range(WIDTH):
        rows = tl.load(taps + nodes * WIDTH + tap, is_node, 0)
        values = tl.load(inputs + rows * input_stride + channels, is_channel, 0.0).to(tl.float32)
        total += values * tl.load(weight + channels * WIDTH + tap, is_channel, 0.0).to(tl.float32)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(output + nodes * num_channels + channels, total, is_node & is_channel)


@triton.jit(do_not_specialize=["num_tiles"])  # type: ignore[untyped-decorator]
def _scan(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    starts: tl.tensor,
    stacks: tl.tensor,
    output: tl.tensor,
    num_tiles: int,
    node_stride: int,
    state_stride: int,
    stack_stride: int,
    output_stride: int,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    KEY_RUN: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
) -> None:
    tiles_per_head: tl.constexpr = (VALUE_SIZE + TILE_VALUES - 1) // TILE_VALUES
    level_stride: tl.constexpr = TILE_VALUES * PADDED_KEY_SIZE
    # A state is [runs of keys, values, keys of a run]. Triton gives a run to 8 threads, so a sum
    # over keys crosses those, where a whole row's would cross all 32.
    runs = tl.arange(0, PADDED_KEY_SIZE // KEY_RUN)[:, None, None]
    tile_values = tl.arange(0, TILE_VALUES)[None, :, None]
    keys = runs * KEY_RUN + tl.arange(0, KEY_RUN)[None, None, :]
    flat = tl.arange(0, level_stride)
    own_stack = stacks + tl.program_id(0).to(tl.int64) * stack_stride
    stack = own_stack + tile_values * PADDED_KEY_SIZE + keys
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        chunk, head = tile // tiles_per_head // NUM_HEADS, tile // tiles_per_head % NUM_HEADS
        first, end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
        if first < end:
            first_value = tile % tiles_per_head * TILE_VALUES
            values = first_value + tile_values
            is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
            key_dims, value_dims = head // GROUP_SIZE * KEY_SIZE + keys, head * VALUE_SIZE + values
            # Flat, or Triton would carry a 16-bit state's layout through the loop, beside its own.
            flat_values, flat_keys = first_value + flat // PADDED_KEY_SIZE, flat % PADDED_KEY_SIZE
            slot = tl.load(slots + chunk).to(tl.int64)
            context_state = states + slot * state_stride
            context_state += (head * VALUE_SIZE + flat_values) * KEY_SIZE + flat_keys
            is_entry = (flat_values < VALUE_SIZE) & (flat_keys < KEY_SIZE) & (slot >= 0)
            tl.store(own_stack + flat, tl.load(context_state, is_entry, 0.0))
            tl.debug_barrier()

            rows = query + key_dims, key + key_dims, value + value_dims
            tables = moves, log_decay + head, rate + head
            ahead = _load_node(first, rows, tables, is_key, is_value, node_stride, NUM_HEADS)
            state = tl.zeros(stack.shape, tl.float32)
            for node in range(first, end):
                row, load_level, save_level, q, k, v, decay, node_rate = ahead
                # The next node's inputs arrive while this one is computed.
                after = tl.minimum(node + 1, end - 1)
                ahead = _load_node(after, rows, tables, is_key, is_value, node_stride, NUM_HEADS)
                q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
                if load_level >= 0:
                    state = tl.load(stack + load_level * level_stride)

                state *= tl.exp(decay)
                q_scale = 1.0
                if IS_DELTA_RULE:
                    q_scale = tl.rsqrt((_sum_keys(q * q) + 1e-6) * KEY_SIZE)
                    k_scale = tl.rsqrt(_sum_keys(k * k) + 1e-6)
                    v = (v - _sum_keys(state * k) * k_scale) * k_scale
                state += (v * node_rate) * k
                result = _sum_keys(state * q) * q_scale
                tl.store(output + row * output_stride + value_dims, result, is_value & (row >= 0))
                if save_level >= 0:
                    tl.store(stack + save_level * level_stride, state)
                    tl.debug_barrier()


@triton.jit  # type: ignore[untyped-decorator]
def _load_node(
    node: tl.tensor,
    rows: tl.tuple,
    tables: tl.tuple,
    is_key: tl.tensor,
    is_value: tl.tensor,
    node_stride: int,
    NUM_HEADS: tl.constexpr,
) -> tl.tuple:
    query, key, value = rows
    moves, log_decay, rate = tables
    return (
        tl.load(moves + 3 * node),
        tl.load(moves + 3 * node + 1),
        tl.load(moves + 3 * node + 2),
        tl.load(query + node * node_stride, is_key, 0.0),
        tl.load(key + node * node_stride, is_key, 0.0),
        tl.load(value + node * node_stride, is_value, 0.0),
        tl.load(log_decay + node * NUM_HEADS),
        tl.load(rate + node * NUM_HEADS),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _sum_keys(terms: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(terms, 0, keep_dims=True), 2, keep_dims=True)
