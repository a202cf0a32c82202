"""Chooses a product for each linear layer of a float32 model, and packs its weight."""

import math
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from treepass.config.arithmetic import Arithmetic, has_fbgemm
from treepass.cpu.heap import release_free_memory
from treepass.cpu.products import BFLOAT16, FLOAT32, INT8, Product

_SAMPLED_ROWS = slice(None, None, 61)
# With this many, a product is bound by arithmetic, and can pay for widening its weights first.
_MANY_ROWS = 128
_WORTHWHILE_SPEEDUP = 1.2
# Each thread holds one weight in float32.
_MAX_PACKING_THREADS = 4
# A layer with fewer is a gate or a router. It takes little time, and its rounding shows most.
_MIN_ROUNDED_OUTPUTS = 257


def pack_weights(
    model: torch.nn.Module, step_s: float = math.inf, arithmetic: Arithmetic = "float32"
) -> None:
    """`step_s` is how long the scheduler lets a forward pass take."""
    # A LoRA layer would pass for the one that it wraps, as it has all of that one's attributes.
    layers = [layer for layer in model.modules() if vars(layer).get("cpu_linear")]
    num_weights = sum(layer.get_parameter("weight").numel() for layer in layers)
    uses_onednn = arithmetic == "float32" and _is_onednn_worthwhile(num_weights, step_s)
    embeddings = {id(m.weight) for m in model.modules() if type(m) is VocabParallelEmbedding}

    def pack(layer: Any) -> None:
        weight = layer.weight
        weight.data = weight.float()
        if product := _choose_product(layer, arithmetic):
            layer.packed_weight = product.pack(weight)  # a trace looks for it there
            plain = weight.half() if uses_onednn else None
            layer.cpu_linear = partial(_multiply, product, layer.packed_weight, plain)
            if id(weight) not in embeddings:  # an output head may share its weight with one
                weight.data = weight.new_empty(0)
        release_free_memory()  # or a small model's wide weights stay in the heap

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_PACKING_THREADS)) as threads:
        list(threads.map(pack, layers))


def _choose_product(layer: Any, arithmetic: Arithmetic) -> Product | None:
    weight = layer.weight
    # Rounded logits would move the probabilities more than all the other layers do.
    is_head = isinstance(layer, VocabParallelEmbedding)
    may_round = not is_head and len(weight) >= _MIN_ROUNDED_OUTPUTS
    if may_round and arithmetic == "int8":
        return INT8
    if may_round and arithmetic == "bfloat16" and _fits(weight, torch.bfloat16):
        return BFLOAT16
    return FLOAT32 if has_fbgemm() and _fits(weight, torch.float16) else None


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """Bfloat16 values fit float16, but for a few so near zero that float32 rounds by more."""
    rows = weight[_SAMPLED_ROWS]
    return bool(rows.dist(rows.to(dtype)) < torch.finfo(rows.dtype).eps * rows.norm())


def _is_onednn_worthwhile(num_weights: int, step_s: float) -> bool:
    """For float32. It needs a second copy of the weights, and gains only in steps of many rows."""
    num_bytes = 2 * num_weights
    if not has_fbgemm() or psutil.virtual_memory().available < 2 * num_bytes:
        return False
    fbgemm_s, onednn_s = _time_multiplication()
    fits_step = _MANY_ROWS * num_weights * fbgemm_s < step_s
    return fits_step and fbgemm_s > _WORTHWHILE_SPEEDUP * onednn_s


def _time_multiplication() -> tuple[float, float]:
    """FBGEMM's and oneDNN's seconds for each weight and row, which depend on the processor."""
    weight, rows = torch.randn(2048, 2048).half(), torch.randn(2 * _MANY_ROWS, 2048)
    multiply = partial(_multiply, FLOAT32, FLOAT32.pack(weight.float()))
    products = [partial(multiply, plain, rows, None, None) for plain in (None, weight)]
    # They take turns, so that other work on the machine slows both.
    times = [[timeit.timeit(product, number=1) for product in products] for _ in range(5)]
    size = len(rows) * weight.numel()
    fbgemm_s, onednn_s = map(min, zip(*times, strict=True))
    return fbgemm_s / size, onednn_s / size


def _multiply(
    product: Product,
    packed: object,
    plain: Tensor | None,
    rows: Tensor,
    _weight: object,
    bias: Tensor | None,
) -> Tensor:
    result: Tensor = (
        torch.ops.mkldnn._linear_pointwise(rows, plain.float(), None, "none", [], "")
        if plain is not None and len(rows) >= _MANY_ROWS
        else product.multiply(rows, packed)
    )
    return result if bias is None else result.add_(bias)
