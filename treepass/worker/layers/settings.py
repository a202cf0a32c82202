from dataclasses import dataclass
from typing import Any, Self

import torch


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
    fp8_format: str | None = None
    """Of the cache: `e4m3` or `e5m2`."""

    @classmethod
    def of(cls, layer: Any) -> Self:
        impl, cache_dtype = layer.impl.get_impl_variants()[0], layer.kv_cache_dtype
        return cls(
            impl.scale,
            layer.sliding_window,
            getattr(layer, "attention_chunk_size", None),
            impl.logits_soft_cap or None,
            impl.sinks,
            impl.alibi_slopes,
            {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}.get(cache_dtype),
        )

    @property
    def uses_distance(self) -> bool:
        return bool(self.window or self.chunk_size) or self.alibi_slopes is not None
