"""Recurrent layers in plain PyTorch, a token at a time, where vLLM's CPU path wants compiled code.

Covers Gated DeltaNet (Qwen3.5, Qwen3-Next), Mamba 2 and short convolutions (LFM2).
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def replace_recurrent_ops() -> None:
    replacements = [
        (gdn_attention, "cpu_gdn_attention_core", gated_delta_net),
        (causal_conv1d, "causal_conv1d_update_cpu_vec", convolve_step),
        (_cpu_ops, "mamba_chunk_scan_fwd_cpu", mamba_scan),
        (_cpu_ops, "selective_state_update_cpu", mamba_step),
    ]
    for module, name, replacement in replacements:
        setattr(module, name, replacement)


def gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # a profiling run
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch: Any = context.attn_metadata[layer.prefix]
    conv_states, states = layer.kv_cache[:2]
    starts, slots = batch.non_spec_query_start_loc, batch.non_spec_state_indices_tensor
    has_state = batch.has_initial_state
    if has_state is None:  # decodes only
        has_state = torch.ones_like(slots, dtype=torch.bool)

    convolved = causal_conv1d.causal_conv1d_fn_cpu(
        mixed_qkv.T,
        layer.conv1d.weight.flatten(1),
        layer.conv1d.bias,
        conv_states if is_conv_state_dim_first() else conv_states.mT,
        starts,
        slots,
        has_state,
        layer.activation,
    )
    query, key, value = (x[0].float() for x in layer.rearrange_mixed_qkv(convolved.T))
    query, key = (
        _to_heads(x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(), value.shape[1])
        for x in (query, key)
    )
    query *= query.shape[-1] ** -0.5
    decay = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp()
    rate = b.float().sigmoid()

    for index, (start, end) in enumerate(pairwise(starts.tolist())):
        stored = states[slots[index]]  # [heads, value, key]
        state = stored.float() if has_state[index] else torch.zeros(stored.shape)
        for t in range(start, end):
            state *= decay[t, :, None, None]
            error = value[t, :, :, None] - state @ key[t, :, :, None]
            state.baddbmm_(error * rate[t, :, None, None], key[t, :, None])
            core_attn_out[t] = (state @ query[t, :, :, None])[..., 0]
        states[slots[index]] = state


def convolve_step(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *_: object,
) -> Tensor:
    """One new token for each request."""
    slots = slots.reshape(len(x), -1)[:, 0]
    state = conv_states[slots]
    output = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    conv_states[slots] = state
    return output[..., 0]


def mamba_scan(
    output: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    starts: Tensor,
) -> None:
    """`states` is [requests, heads, head, state], and is advanced in place."""
    b, c = (_to_heads(tensor.float(), x.shape[1]) for tensor in (b, c))
    decay, inputs = (dt * a).exp(), x * dt[..., None]
    result = torch.empty(x.shape)
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, end):
            state *= decay[t, :, None, None]
            state.baddbmm_(inputs[t, :, :, None], b[t, :, None])
            result[t] = (state @ c[t, :, :, None])[..., 0]
    if d is not None:
        result += x * d.reshape(len(d), -1)
    output.copy_(result if z is None else result * silu(z))


def mamba_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor,
    is_dt_softplus: bool,
    slots: Tensor,
    target_slots: Tensor | None,
    _null_slot: int,
    output: Tensor,
    *_: object,
) -> None:
    """One new token for each request. vLLM hands over each head's scalars broadcast."""
    dt = (dt.float() + dt_bias)[..., 0]
    state = states[slots.flatten()].float()
    dt = softplus(dt) if is_dt_softplus else dt
    mamba_scan(output, state, x, dt, a[:, 0, 0], b, c, d, z, torch.arange(len(x) + 1))
    states[(slots if target_slots is None else target_slots).flatten()] = state.to(states.dtype)


def _to_heads(grouped: Tensor, num_heads: int) -> Tensor:
    return grouped.repeat_interleave(num_heads // grouped.shape[1], 1)
