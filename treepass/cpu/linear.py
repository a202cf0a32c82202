"""Float32 matrix products over weights that stay in their checkpoint's 16 bits.

A CPU decodes as fast as it can read the weights, and FBGEMM widens them only in its registers.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from vllm.model_executor.layers.linear import LinearBase

_SAMPLED_ROWS = slice(None, None, 61)


def pack_weights(model: torch.nn.Module) -> None:
    if "fbgemm" in torch.backends.quantized.supported_engines:
        layers = [layer for layer in model.modules() if getattr(layer, "cpu_linear", None)]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(_pack, layers))
        ctypes.CDLL(None).malloc_trim(0)  # or a small model's wide weights stay in the heap


def _pack(layer: torch.nn.Module) -> None:
    weight = layer.get_parameter("weight")
    if weight.dtype == torch.float32 and _fits_half(weight):
        layer.packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, None)
        layer.cpu_linear = partial(_multiply, layer.packed_weight)  # type: ignore[assignment]
        if isinstance(layer, LinearBase):  # an output head may share its weight with the embedding
            weight.data = weight.new_empty(0)


def _fits_half(weight: torch.Tensor) -> bool:
    """Bfloat16 values do, but for a few so near zero that float32's own rounding is larger."""
    rows = weight[_SAMPLED_ROWS]
    return bool(rows.dist(rows.half()) < torch.finfo(rows.dtype).eps * rows.norm())


def _multiply(
    packed: torch.ScriptObject, rows: torch.Tensor, _weight: object, bias: torch.Tensor | None
) -> torch.Tensor:
    product: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(rows, packed)
    return product if bias is None else product.add_(bias)
