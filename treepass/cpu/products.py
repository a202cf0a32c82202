"""Ways to multiply float32 rows by a weight, which is first packed for its library."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import scipy.linalg
import torch
from torch import Tensor

# oneDNN lays a weight out for about this many rows.
_USUAL_ROWS = 256
_MAX_ROTATED_CHANNELS = 64


class Product(NamedTuple):
    pack: Callable[[Tensor], Any]
    multiply: Callable[[Tensor, Any], Tensor]
    min_rows: int = 0
    """With fewer, `FLOAT32` is at least as fast."""


def _pack_float16(weight: Tensor) -> Any:
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


FLOAT32 = Product(_pack_float16, torch.ops.quantized.linear_dynamic_fp16)
"""A CPU decodes as fast as it can read the weights. FBGEMM widens them only in its registers."""


def _multiply_widened(rows: Tensor, weight: Tensor) -> Tensor:
    return multiply_in_onednn(rows, weight.float())


WIDENED_FLOAT32 = Product(Tensor.half, _multiply_widened, min_rows=128)
"""Faster on some processors, once a product is so large that it pays for widening the weight."""


def _pack_bfloat16(weight: Tensor) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), _USUAL_ROWS)


def _multiply_bfloat16(rows: Tensor, packed: Tensor) -> Tensor:
    return multiply_in_onednn(rows.bfloat16(), packed).float()


BFLOAT16 = Product(_pack_bfloat16, _multiply_bfloat16, min_rows=8)
"""The rows and the result are rounded, and the sums are in float32."""


def _pack_int8(weight: Tensor) -> Any:
    weight = _rotate(weight)
    # Without VNNI, the sum of two products must fit 16 bits.
    limit = 127 if torch.cpu.get_capabilities().get("avx512_vnni") else 63
    scales = _measure_rows(weight)[:, 0] / limit
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):  # that quantised tensors are deprecated
        rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(rounded, None)


def _multiply_int8(rows: Tensor, packed: torch.ScriptObject) -> Tensor:
    rotated = _rotate(rows)
    scales = _measure_rows(rotated) / 127
    product: Tensor = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(
        rotated.div_(scales), 1.0, 128, packed
    )
    return product.mul_(scales)


INT8 = Product(_pack_int8, _multiply_int8)
"""Each row and each output has a scale of its own.

A few channels of a row are far larger than the rest, and would take all of its 8 bits. So both
sides are first rotated alike, which spreads those channels out and changes no product.
"""


def multiply_in_onednn(rows: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


def _measure_rows(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).clamp_(min=1e-20)


def _rotate(rows: Tensor) -> Tensor:
    rotation = _make_rotation(math.gcd(int(rows.shape[-1]), _MAX_ROTATED_CHANNELS))
    return (rows.reshape(-1, len(rotation)) @ rotation).view_as(rows)


@cache
def _make_rotation(size: int) -> Tensor:
    return torch.from_numpy(scipy.linalg.hadamard(size) / math.sqrt(size)).float()
