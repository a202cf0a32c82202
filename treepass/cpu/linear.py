"""Chooses the products of each linear layer of a float32 model, and packs its weight for them.

Few rows wait for memory and many for arithmetic. Given room, each case has a copy of the weight.
"""

import math
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from treepass.config.arithmetic import Arithmetic, has_fbgemm
from treepass.config.memory import measure_free_memory
from treepass.cpu.heap import release_free_memory
from treepass.cpu.products import BFLOAT16, FLOAT32, INT8, WIDENED_FLOAT32, Product

_Packed: TypeAlias = tuple[Product, Any]

_SAMPLED_ROWS = slice(None, None, 61)
# For a second copy in 16 bits, and as much again.
_SPARE_BYTES_PER_WEIGHT = 4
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
    has_room = measure_free_memory() >= _SPARE_BYTES_PER_WEIGHT * num_weights
    exact = [FLOAT32] if has_fbgemm() else []
    if exact and has_room and arithmetic == "float32" and _is_widening_faster(num_weights, step_s):
        exact.append(WIDENED_FLOAT32)
    embeddings = {id(m.weight) for m in model.modules() if type(m) is VocabParallelEmbedding}

    def pack(layer: Any) -> None:
        weight = layer.weight
        weight.data = weight.float()
        products = exact if _fits(weight, torch.float16) else []
        if rounded := _choose_rounded(layer, arithmetic):
            products = [*products, rounded] if rounded.min_rows and has_room else [rounded]
        if products:
            packed = [(product, product.pack(weight)) for product in products]
            layer.packed_weight = packed[0][1]  # a trace looks for it there
            layer.cpu_linear = partial(_multiply, packed[0], packed[-1])
            if id(weight) not in embeddings:  # an output head may share its weight with one
                weight.data = weight.new_empty(0)
        release_free_memory()  # or a small model's wide weights stay in the heap

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_PACKING_THREADS)) as threads:
        list(threads.map(pack, layers))


def _choose_rounded(layer: Any, arithmetic: Arithmetic) -> Product | None:
    # Rounded logits would move the probabilities more than all the other layers do.
    if isinstance(layer, VocabParallelEmbedding) or len(layer.weight) < _MIN_ROUNDED_OUTPUTS:
        return None
    if arithmetic == "bfloat16" and _fits(layer.weight, torch.bfloat16):
        return BFLOAT16
    return INT8 if arithmetic == "int8" else None


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """Bfloat16 values fit float16, but for a few so near zero that float32 rounds by more."""
    rows = weight[_SAMPLED_ROWS]
    return bool(rows.dist(rows.to(dtype)) < torch.finfo(rows.dtype).eps * rows.norm())


def _is_widening_faster(num_weights: int, step_s: float) -> bool:
    plain_s, widened_s = _time_multiplication()
    fits_step = WIDENED_FLOAT32.min_rows * num_weights * plain_s < step_s
    return fits_step and plain_s > _WORTHWHILE_SPEEDUP * widened_s


def _time_multiplication() -> tuple[float, float]:
    """Seconds for each weight and row, without and with widening. They depend on the processor."""
    weight = torch.randn(2048, 2048).half().float()
    rows = torch.randn(2 * WIDENED_FLOAT32.min_rows, 2048)
    calls = [partial(p.multiply, rows, p.pack(weight)) for p in (FLOAT32, WIDENED_FLOAT32)]
    # They take turns, so that other work on the machine slows both.
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(5)]
    size = len(rows) * weight.numel()
    plain_s, widened_s = map(min, zip(*times, strict=True))
    return plain_s / size, widened_s / size


def _multiply(
    for_few: _Packed, for_many: _Packed, rows: Tensor, _weight: object, bias: Tensor | None
) -> Tensor:
    product, packed = for_many if len(rows) >= for_many[0].min_rows else for_few
    result = product.multiply(rows, packed)
    return result if bias is None else result.add_(bias)
