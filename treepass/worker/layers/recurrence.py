"""Tree rows in gated delta nets, Mamba 2 and short convolutions.

The stock layer runs first, with gates that make it skip the tree's rows, so the state that it
leaves is the context's. The tree is then walked from that state, and stores none of its own.

A step of whole decisions leaves no state that anything reads. So there the walks take the contexts'
rows too, and the stock layer, whose many launches take longer than its arithmetic, does not run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.third_party.flash_linear_attention.ops import fused_post_conv_gating
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from treepass.patches import wrap
from treepass.worker.batch import TreeChunk
from treepass.worker.layers.slots import StateSlots
from treepass.worker.layers.walk import Walks

RECURRENT_LAYERS = (QwenGatedDeltaNetAttention, MambaMixer2, ShortConv)
# Its sigmoid and its softplus are both exactly 0, and it fits 16 bits.
_CLOSED_GATE = -1e4


class ScanInputs(NamedTuple):
    """For each node, `state = exp(log_decay) * state + rate * outer(value, key)`, and the output
    is `state @ query`. A group of heads shares a query and a key."""

    query: Tensor
    key: Tensor
    value: Tensor
    """[nodes, heads, value]"""
    log_decay: Tensor
    rate: Tensor
    is_delta_rule: bool
    """Then `state @ key` is first taken off the value, and the query and key are normalised."""


def make_delta_net_inputs(layer: Any, convolved: Tensor, b: Tensor, a: Tensor) -> ScanInputs:
    key_size = layer.key_dim // layer.tp_size
    query, key, value = convolved.tensor_split([key_size, 2 * key_size], 1)
    if convolved.is_cuda:
        log_decay, rate = fused_post_conv_gating(a, b, layer.A_log, layer.dt_bias, layer.beta_scale)
    else:
        log_decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
        rate = b.float().sigmoid() * layer.beta_scale
    return ScanInputs(
        query.unflatten(1, (-1, layer.head_k_dim)),
        key.unflatten(1, (-1, layer.head_k_dim)),
        value.unflatten(1, (-1, layer.head_v_dim)),
        log_decay,
        rate,
        is_delta_rule=True,
    )


class RecurrenceKernels(NamedTuple):
    convolve: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, bool], Tensor]
    scan: Callable[[ScanInputs, Walks, Tensor, Tensor, Tensor], None]


class TreeRecurrence:
    def __init__(self, runner: GPUModelRunner, kernels: RecurrenceKernels) -> None:
        self._runner, self._kernels = runner, kernels
        self._short_conv_rows: tuple[Tensor, Tensor] | None = None
        self.prepare([])

    def attach(self, layer: Any) -> None:
        if isinstance(layer, QwenGatedDeltaNetAttention):
            wrap(layer, "_forward_core", partial(self._run_delta_net, layer))
        elif isinstance(layer, MambaMixer2):
            wrap(layer, "conv_ssm_forward", partial(self._run_mamba, layer))
        else:
            layer.in_proj.register_forward_hook(partial(self._run_short_conv, layer))
            layer.out_proj.register_forward_pre_hook(self._write_short_conv_rows)

    def find_states(self) -> None:
        """Call it for each new KV cache."""
        self._slots = StateSlots(self._runner)

    def prepare(self, chunks: list[TreeChunk], whole: Walks | None = None) -> None:
        """`whole` has as many chunks, or more for padding."""
        self._chunks, self._is_active = chunks, bool(chunks or whole)
        # The first layer that needs them makes them for all the others.
        self._walks_by_width = {whole.taps.shape[1]: whole} if whole else {}
        if self._is_active:
            self._slots.write(chunks, whole)

    def _run_delta_net(
        self,
        layer: Any,
        stock: Callable[..., None],
        mixed_qkv: Tensor,
        b: Tensor,
        a: Tensor,
        core_attn_out: Tensor,
    ) -> None:
        if not self._is_active:
            stock(mixed_qkv, b, a, core_attn_out)
            return
        walks, mixed, gates = self._convolve(layer, layer.conv1d, mixed_qkv, b, a)
        if not walks.is_whole:
            stock(mixed_qkv, b, a, core_attn_out)
        inputs = make_delta_net_inputs(layer, mixed, *gates)
        self._kernels.scan(inputs, walks, layer.kv_cache[1], self._slots[layer], core_attn_out)

    def _run_mamba(
        self, layer: Any, stock: Callable[..., None], projected_states: Tensor, output: Tensor
    ) -> None:
        if not self._is_active:
            stock(projected_states, output)
            return
        sizes = [layer.tped_conv_size, layer.tped_dt_size]
        unmixed, dt = projected_states[:, -sum(sizes) :].split(sizes, 1)
        walks, mixed, [dt] = self._convolve(layer, layer.conv1d, unmixed, dt)
        if not walks.is_whole:
            stock(projected_states, output)
        x, b, c = layer.split_hidden_states_B_C_fn(mixed)
        x, dt = x.unflatten(1, (-1, layer.head_dim)), softplus(dt.float() + layer.dt_bias)
        b, c = (part.unflatten(1, (-1, layer.ssm_state_size)) for part in (b, c))
        inputs = ScanInputs(c, b, x, log_decay=dt * layer.A, rate=dt, is_delta_rule=False)
        output = output.unflatten(1, (-1, layer.head_dim))
        self._kernels.scan(inputs, walks, layer.kv_cache[1], self._slots[layer], output)
        output[walks.tree_rows] += x[walks.tree_nodes] * layer.D[:, None].to(x.dtype)

    def _run_short_conv(self, layer: Any, _module: object, _args: object, projected: Any) -> None:
        if self._chunks:
            b, c, x = projected[0].chunk(3, 1)
            walks, mixed, _ = self._convolve(layer, layer.conv, b * x, has_silu=False)
            self._short_conv_rows = walks.tree_rows, c[walks.tree_rows] * mixed[walks.tree_nodes]

    def _write_short_conv_rows(self, _module: object, args: tuple[Tensor]) -> None:
        if self._short_conv_rows:
            (rows, values), self._short_conv_rows = self._short_conv_rows, None
            args[0][rows] = values

    def _convolve(
        self, layer: Any, conv: Any, unmixed: Tensor, *gates: Tensor, has_silu: bool = True
    ) -> tuple[Walks, Tensor, list[Tensor]]:
        """Each node's convolution and gates. Closes the tree rows' `gates` for the stock layer."""
        weight = conv.weight.flatten(1)
        num_channels, width = weight.shape
        if width not in self._walks_by_width:
            self._walks_by_width[width] = Walks.of(self._chunks, width, unmixed.device)
        walks = self._walks_by_width[width]

        states = layer.kv_cache[0].mT if is_conv_state_dim_first() else layer.kv_cache[0]
        # No tap reads what a slot of -1 gives.
        stored = states[self._slots[layer], : width - 1].flatten(0, 1).to(unmixed.dtype)
        if walks.is_whole:
            # Each row is its own node, so the step's inputs are read where they lie.
            fresh, *node_gates = (part[: len(walks.taps)] for part in (unmixed, *gates))
            earlier = stored
        else:
            fresh = torch.cat([part[walks.input_rows] for part in (unmixed, *gates)], 1)
            stored = pad(stored, (0, fresh.shape[1] - num_channels, 0, 1))
            inputs = torch.cat([fresh, stored, *(r.carried[layer.prefix] for r in walks.resumed)])
            for request, carried in walks.unfinished.items():
                request.carried[layer.prefix] = inputs[carried]
            for gate in gates:
                gate.index_fill_(0, walks.tree_rows, _CLOSED_GATE)
            earlier = inputs[len(fresh) :]
            all_gates = inputs[:, num_channels:].index_select(0, walks.taps[:, -1])
            node_gates = list(all_gates.split([gate.shape[1] for gate in gates], 1))
        mixed = self._kernels.convolve(fresh, earlier, walks.taps, weight, conv.bias, has_silu)
        return walks, mixed, node_gates
