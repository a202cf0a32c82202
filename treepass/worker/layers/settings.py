from dataclasses import dataclass
from typing import Any, Self

import torch
from vllm.config import ModelConfig

FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
"""By vLLM's `kv_cache_dtype`."""


def has_bidirectional_images(model: ModelConfig) -> bool:
    """Whether an image's tokens also attend to its later ones."""
    return model.is_mm_prefix_lm and model.supports_multimodal_inputs


@dataclass(frozen=True)
class AttentionSettings:
    """What one layer does beyond plain causal attention."""

    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    chunk_size: int | None = None
    """A query sees only the positions in its own chunk of this many."""
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    fp8_dtype: torch.dtype | None = None
    """Of the cache, which holds it as bytes."""

    @classmethod
    def of(cls, layer: Any) -> Self:
        impl = layer.impl.get_impl_variants()[0]
        return cls(
            impl.scale,
            layer.sliding_window,
            getattr(layer, "attention_chunk_size", None),
            impl.logits_soft_cap or None,
            impl.sinks,
            impl.alibi_slopes,
            FP8_DTYPES.get(layer.kv_cache_dtype),
        )

    @property
    def uses_distance(self) -> bool:
        return bool(self.window or self.chunk_size) or self.alibi_slopes is not None
