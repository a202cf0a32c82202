"""Float32 matrix products over weights that stay in their checkpoint's 16 bits.

A CPU decodes as fast as it can read the weights, and FBGEMM widens them only in its registers.
"""

import ctypes
import math
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_SAMPLED_ROWS = slice(None, None, 61)
# With this many, a product is bound by arithmetic, and can pay for widening its weights first.
_MANY_ROWS = 128
_WORTHWHILE_SPEEDUP = 1.2
# Each thread holds one weight in float32.
_MAX_PACKING_THREADS = 4


def pack_weights(model: torch.nn.Module, step_s: float = math.inf) -> None:
    """`step_s` is how long the scheduler lets a forward pass take."""
    # A LoRA layer would pass for the one that it wraps, as it has all of that one's attributes.
    layers = [layer for layer in model.modules() if vars(layer).get("cpu_linear")]
    num_weights = sum(layer.get_parameter("weight").numel() for layer in layers)
    uses_onednn = _can_pack() and _is_onednn_worthwhile(num_weights, step_s)
    embeddings = {id(m.weight) for m in model.modules() if type(m) is VocabParallelEmbedding}
    pack = partial(_pack, uses_onednn=uses_onednn, embeddings=embeddings)
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_PACKING_THREADS)) as threads:
        list(threads.map(pack, layers))


def _is_onednn_worthwhile(num_weights: int, step_s: float) -> bool:
    """It needs a second copy of the weights, and gains only in steps of many rows."""
    num_bytes = 2 * num_weights
    if psutil.virtual_memory().available < 2 * num_bytes:
        return False
    fbgemm_s, onednn_s = _time_multiplication()
    fits_step = _MANY_ROWS * num_weights * fbgemm_s < step_s
    return fits_step and fbgemm_s > _WORTHWHILE_SPEEDUP * onednn_s


def _time_multiplication() -> tuple[float, float]:
    """FBGEMM's and oneDNN's seconds for each weight and row, which depend on the processor."""
    weight, rows = torch.randn(2048, 2048).half(), torch.randn(2 * _MANY_ROWS, 2048)
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    products = [partial(_multiply, packed, plain, rows, None, None) for plain in (None, weight)]
    # They take turns, so that other work on the machine slows both.
    times = [[timeit.timeit(product, number=1) for product in products] for _ in range(5)]
    size = len(rows) * weight.numel()
    fbgemm_s, onednn_s = map(min, zip(*times, strict=True))
    return fbgemm_s / size, onednn_s / size


def _can_pack() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def _pack(layer: torch.nn.Module, uses_onednn: bool, embeddings: set[int]) -> None:
    weight = layer.get_parameter("weight")
    weight.data = weight.float()
    if _can_pack() and _fits_half(weight):
        layer.packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, None)
        plain = weight.half() if uses_onednn else None
        layer.cpu_linear = partial(_multiply, layer.packed_weight, plain)  # type: ignore[assignment]
        if id(weight) not in embeddings:  # an output head may share its weight with one
            weight.data = weight.new_empty(0)
    ctypes.CDLL(None).malloc_trim(0)  # or a small model's wide weights stay in the heap


def _fits_half(weight: Tensor) -> bool:
    """Bfloat16 values do, but for a few so near zero that float32's own rounding is larger."""
    rows = weight[_SAMPLED_ROWS]
    return bool(rows.dist(rows.half()) < torch.finfo(rows.dtype).eps * rows.norm())


def _multiply(
    packed: torch.ScriptObject,
    plain: Tensor | None,
    rows: Tensor,
    _weight: object,
    bias: Tensor | None,
) -> Tensor:
    product: Tensor = (
        torch.ops.mkldnn._linear_pointwise(rows, plain.float(), None, "none", [], "")
        if plain is not None and len(rows) >= _MANY_ROWS
        else torch.ops.quantized.linear_dynamic_fp16(rows, packed)
    )
    return product if bias is None else product.add_(bias)
