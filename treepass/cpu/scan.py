"""The scan of recurrent layers in plain PyTorch, a token at a time: along text, and along trees."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from treepass.worker.layers.recurrence import RecurrenceKernels, ScanInputs
from treepass.worker.layers.walk import Walks


class Scan:
    def __init__(self, inputs: ScanInputs) -> None:
        query, key = inputs.query.float(), inputs.key.float()
        if inputs.is_delta_rule:
            query, key = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query, key))
            query *= query.shape[-1] ** -0.5
        group_size = inputs.value.shape[1] // key.shape[1]
        self._query, self._key = (
            x.repeat_interleave(group_size, 1)[..., None] for x in (query, key)
        )
        self._value = inputs.value.float()[..., None]
        self._decay = inputs.log_decay.exp()[..., None, None]
        self._rate = inputs.rate[..., None, None]
        self._is_delta_rule = inputs.is_delta_rule

    def advance(self, state: Tensor, token: int) -> Tensor:
        """Update `state`, which is [heads, value, key], and give the token's output."""
        key, value = self._key[token], self._value[token]
        state *= self._decay[token]
        if self._is_delta_rule:
            value = value - state @ key
        state.baddbmm_(value * self._rate[token], key.mT)
        return (state @ self._query[token])[..., 0]


def convolve_tree(
    fresh: Tensor,
    earlier: Tensor,
    taps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    has_silu: bool,
) -> Tensor:
    inputs = torch.cat([part[:, : len(weight)] for part in (fresh, earlier)])
    mixed = (pad(inputs, (0, 0, 0, 1))[taps] * weight.T).sum(1)
    mixed = mixed if bias is None else mixed + bias
    return silu(mixed) if has_silu else mixed


def scan_tree(
    inputs: ScanInputs, walks: Walks, states: Tensor, slots: Tensor, output: Tensor
) -> None:
    scan, moves, segments = Scan(inputs), walks.moves.tolist(), walks.segments.tolist()
    starts = walks.starts[: int(walks.num_chunks) + 1].tolist()
    for slot, (start, end) in zip(slots.tolist(), pairwise(starts), strict=False):
        stack = {0: states[slot] if slot >= 0 else torch.zeros_like(states[0])}
        for node in range(segments[start][0], segments[end - 1][1]):
            row, load_level, save_level = moves[node]
            if load_level >= 0:
                state = stack[load_level].to(torch.float32, copy=True)
            result = scan.advance(state, node)
            if row >= 0:
                output[row] = result
            if save_level >= 0:
                stack[save_level] = state.clone()


TORCH_KERNELS = RecurrenceKernels(convolve_tree, scan_tree)
