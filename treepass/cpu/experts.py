"""A mixture of experts in plain PyTorch, where vLLM's CPU path wants compiled code."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

from treepass.patches import patch


def replace_expert_ops() -> None:
    patch(cpu_moe, "cpu_prepack_moe_weight", lambda weight, _isa: weight)
    patch(cpu_moe, "cpu_fused_moe", run_experts)


def run_experts(
    output: Tensor,
    rows: Tensor,
    up_weights: Tensor,
    down_weights: Tensor,
    up_biases: Tensor | None,
    down_biases: Tensor | None,
    shares: Tensor,
    choices: Tensor,
    activation: str,
    _isa: str,
    are_rows_weighted: bool,
) -> None:
    """`choices` holds each row's experts, and `shares` the weights of their outputs."""
    total = torch.zeros_like(rows)
    for expert in choices.unique().tolist():
        chosen, ranks = torch.where(choices == expert)
        up_bias, down_bias = (b if b is None else b[expert] for b in (up_biases, down_biases))
        hidden = _ACTIVATIONS[activation](linear(rows[chosen], up_weights[expert], up_bias))
        result = linear(hidden, down_weights[expert], down_bias)
        if not are_rows_weighted:
            result *= shares[chosen, ranks, None]
        total.index_add_(0, chosen, result)
    output.copy_(total)


def _gated(activate: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda both: activate(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]


def _clamped_swiglu(both: Tensor) -> Tensor:
    """gpt-oss's, whose gates and values alternate."""
    gate, value = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (value + 1)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": _gated(silu),
    "gelu": _gated(gelu),
    "gelu_tanh": _gated(lambda gate: gelu(gate, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda values: values.relu().square(),
}
