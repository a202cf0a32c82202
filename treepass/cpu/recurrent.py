"""Recurrent layers in plain PyTorch, a token at a time, where vLLM's CPU path wants compiled code.

Covers Gated DeltaNet (Qwen3.5, Qwen3-Next), Mamba 2 and short convolutions (LFM2).
"""

from collections.abc import Iterator
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from treepass.cpu.scan import Scan
from treepass.patches import patch
from treepass.worker.layers.recurrence import ScanInputs, make_delta_net_inputs


def replace_recurrent_ops() -> None:
    patch(gdn_attention, "cpu_gdn_attention_core", _call_forward_core)
    patch(QwenGatedDeltaNetAttention, "_forward_core", gated_delta_net)
    patch(causal_conv1d, "causal_conv1d_update_cpu", convolve_step)
    # vLLM's own for CPUs knows nothing of drafts.
    patch(ShortConv, "forward_native", ShortConv.forward_cuda)
    patch(_cpu_ops, "mamba_chunk_scan_fwd_cpu", mamba_scan)
    patch(_cpu_ops, "selective_state_update_cpu", mamba_step)


def _call_forward_core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    """As on a GPU, so that the tree pass has one method to stand in front of."""
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer._forward_core(mixed_qkv, b, a, core_attn_out)


def gated_delta_net(
    layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
) -> None:
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # a profiling run
        return
    batch: Any = context.attn_metadata[layer.prefix]
    conv_states, states = layer.kv_cache[:2]
    conv_states = conv_states.mT if is_conv_state_dim_first() else conv_states
    conv = layer.conv1d
    for sequence in _list_sequences(batch):
        rows, slots, num_accepted = sequence
        state = states[slots[num_accepted - 1]].to(torch.float32, copy=True)
        if not num_accepted:
            state.zero_()
        mixed = _convolve(mixed_qkv[rows], conv_states[slots[0]], conv.weight, conv.bias, sequence)
        scan = Scan(make_delta_net_inputs(layer, silu(mixed), b[rows], a[rows]))
        for token, row in enumerate(rows):
            core_attn_out[row] = scan.advance(state, token)
            if len(slots) > 1:
                states[slots[token]] = state
        if len(slots) == 1:
            states[slots[0]] = state


class _Sequence(NamedTuple):
    rows: list[int]
    slots: list[int]
    """One, or under speculation one for each token, as any may be the last accepted."""
    num_accepted: int
    """Of its last step's tokens: 1 without speculation, and 0 if it had no step."""


def _list_sequences(batch: Any) -> Iterator[_Sequence]:
    def split(rows: Tensor | None, starts: Tensor) -> list[list[int]]:
        all_rows = range(batch.num_actual_tokens) if rows is None else rows.tolist()
        return [list(all_rows[start:end]) for start, end in pairwise(starts.tolist())]

    if batch.num_spec_decodes:
        rows = split(batch.spec_token_indx, batch.spec_query_start_loc)
        slots, counts = batch.spec_state_indices_tensor, batch.num_accepted_tokens
        yield from map(_Sequence, rows, slots.tolist(), counts.tolist())
    if batch.num_prefills or batch.num_decodes:
        rows = split(batch.non_spec_token_indx, batch.non_spec_query_start_loc)
        slots, has_state = batch.non_spec_state_indices_tensor[:, None], batch.has_initial_state
        counts = repeat(1) if has_state is None else has_state.int().tolist()
        yield from map(_Sequence, rows, slots.tolist(), counts)


def _list_decodes(
    slots: Tensor, starts: Tensor | None, num_accepted: Tensor | None
) -> Iterator[_Sequence]:
    """Without speculation, each has one row."""
    ends = range(len(slots) + 1) if starts is None else starts.tolist()
    rows = (list(range(*pair)) for pair in pairwise(ends))
    counts = repeat(1) if num_accepted is None else num_accepted.tolist()
    return map(_Sequence, rows, slots.reshape(len(slots), -1).tolist(), counts)


def _convolve(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, sequence: _Sequence
) -> Tensor:
    """`state` is [token, channel]. It keeps the inputs that any accepted row would need."""
    history = weight.shape[-1] - 1
    earlier = state[max(0, sequence.num_accepted - 1) :][:history].to(x.dtype)
    unmixed = torch.cat([earlier if sequence.num_accepted else torch.zeros_like(earlier), x])
    kept = unmixed[1:] if len(sequence.slots) > 1 else unmixed[-history:]
    state[: len(kept)] = kept
    return conv1d(unmixed.T, weight.view(len(weight), 1, -1), bias, groups=len(weight)).T


def convolve_step(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    starts: Tensor | None,
    _null_slot: int | None,
    num_accepted_tokens: Tensor | None = None,
    **_: object,
) -> Tensor:
    output = torch.cat(
        [
            _convolve(x[decode.rows], conv_states[decode.slots[0]].T, weight, bias, decode)
            for decode in _list_decodes(slots, starts, num_accepted_tokens)
        ]
    )
    return silu(output) if activation else output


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
    chunk_states: Tensor | None = None,
    chunk_starts: Tensor | None = None,
) -> None:
    """`states` is [requests, heads, head, state], and is advanced in place.

    `chunk_states` is given the state at the end of each chunk.
    """
    chunk_ends = [] if chunk_starts is None else chunk_starts[1:].tolist()
    scan = Scan(ScanInputs(c, b, x, log_decay=dt * a, rate=dt, is_delta_rule=False))
    result = torch.empty(x.shape)
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for token in range(start, end):
            result[token] = scan.advance(state, token)
            if chunk_states is not None and token + 1 in chunk_ends:
                chunk_states[chunk_ends.index(token + 1)] = state
    output.copy_(_skip_and_gate(result, x, d, z))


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
    _target_slots: Tensor | None,
    _null_slot: int,
    output: Tensor,
    num_accepted: Tensor | None,
    starts: Tensor | None,
) -> None:
    """vLLM hands over each head's scalars broadcast."""
    dt = (dt.float() + dt_bias)[..., 0]
    dt = softplus(dt) if is_dt_softplus else dt
    scan = Scan(ScanInputs(c, b, x, log_decay=dt * a[:, 0, 0], rate=dt, is_delta_rule=False))
    result = torch.empty(x.shape)
    for rows, own_slots, count in _list_decodes(slots, starts, num_accepted):
        state = states[own_slots[count - 1]].to(torch.float32, copy=True)
        for row, slot in zip(rows, own_slots, strict=False):
            result[row] = scan.advance(state, row)
            states[slot] = state
    output.copy_(_skip_and_gate(result, x, d, z))


def _skip_and_gate(scanned: Tensor, x: Tensor, d: Tensor | None, z: Tensor | None) -> Tensor:
    if d is not None:
        scanned += x * d.reshape(len(d), -1)
    return scanned if z is None else scanned * silu(z)
