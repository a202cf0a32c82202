"""Which numbers a CPU multiplies its large matrices in. All else stays in float32."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch

Arithmetic: TypeAlias = Literal["float32", "bfloat16", "int8"]


def choose_arithmetic(engine_args: Mapping[str, Any], is_drafter: bool) -> Arithmetic:
    if engine_args.get("quantization") == "int8":
        if engine_args.get("dtype", "float32") != "float32":
            raise ValueError("engine_args: quantization int8 goes with no dtype but float32")
        if not has_fbgemm():
            raise ValueError("engine_args: quantization int8 needs an x86 processor with AVX2")
        return "int8"
    # A drafter mostly decodes, which waits for memory and not for arithmetic.
    may_round = "dtype" not in engine_args and not is_drafter
    return "bfloat16" if may_round and has_fast_bfloat16() else "float32"


def has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def has_fast_bfloat16() -> bool:
    """Intel's AVX512-BF16 is slower than its float32."""
    return has_amx() or (is_amd() and bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # no Intel processor has it


def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
