"""The convolution along a tree's paths, on a GPU."""

import triton
import triton.language as tl
from torch import Tensor

_TILE_NODES, _TILE_CHANNELS = 4, 256


def convolve(
    fresh: Tensor,
    earlier: Tensor,
    taps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    has_silu: bool,
) -> Tensor:
    """`taps` count the rows of `fresh`, then those of `earlier`, and then a row of zeros."""
    num_nodes, (num_channels, width) = len(taps), weight.shape
    output = fresh.new_empty(num_nodes, num_channels)
    _convolve[triton.cdiv(num_nodes, _TILE_NODES), triton.cdiv(num_channels, _TILE_CHANNELS)](
        fresh,
        earlier,
        taps,
        weight,
        bias,
        output,
        num_nodes,
        len(fresh),
        len(earlier),
        num_channels,
        fresh.stride(0),
        earlier.stride(0),
        WIDTH=width,
        HAS_SILU=has_silu,
        TILE_NODES=_TILE_NODES,
        TILE_CHANNELS=_TILE_CHANNELS,
        num_warps=1,
    )
    return output


@triton.jit(do_not_specialize=["num_nodes", "num_fresh", "num_earlier"])  # type: ignore[untyped-decorator]
def _convolve(
    fresh: tl.tensor,
    earlier: tl.tensor,
    taps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    num_nodes: int,
    num_fresh: int,
    num_earlier: int,
    num_channels: int,
    fresh_stride: int,
    earlier_stride: int,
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
        earlier_rows = earlier + (rows - num_fresh) * earlier_stride
        is_earlier = (rows >= num_fresh) & (rows < num_fresh + num_earlier)
        # One load from a choice of pointers would take each number singly.
        values = tl.load(fresh + rows * fresh_stride + channels, is_channel & (rows < num_fresh), 0)
        values = tl.load(earlier_rows + channels, is_channel & is_earlier, values)
        total += values * tl.load(weight + channels * WIDTH + tap, is_channel, 0.0).to(tl.float32)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(output + nodes * num_channels + channels, total, is_node & is_channel)
