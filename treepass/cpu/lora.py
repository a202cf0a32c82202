"""LoRA's products on CPUs. vLLM's own would copy an adapter's weights for every token."""

from typing import Any

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class GroupedLora(PunicaWrapperCPU):
    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        scale: float,
        output_slices: tuple[int, ...],
        **_: Any,
    ) -> None:
        """Adds to `y`, whose columns are the slices of a fused layer."""
        slots = self.token_lora_indices[: len(x)]
        for slot in slots[slots >= 0].unique().tolist():
            rows = (slots == slot).nonzero().flatten()
            inputs, outputs = x[rows], y.split(list(output_slices), -1)
            for output, a, b in zip(outputs, lora_a_stacked, lora_b_stacked, strict=True):
                output.index_add_(0, rows, inputs @ a[slot, 0].T @ b[slot, 0].T, alpha=scale)
