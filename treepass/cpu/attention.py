"""A vLLM attention backend in plain PyTorch, over the paged cache, with tree masks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from treepass.worker.batch import TreeChunk


@dataclass(frozen=True)
class _Span:
    """One request's queries, and the cached keys that they may see."""

    rows: slice
    blocks: torch.Tensor
    distances: torch.Tensor
    """[queries, keys]: how far back each key lies."""
    mask: torch.Tensor
    """[queries, keys]: 0 where the query sees the key, and -inf elsewhere."""


@dataclass
class TorchMetadata(AttentionMetadata):
    common: CommonAttentionMetadata
    spans_by_window: dict[int | None, list[_Span]] = field(default_factory=dict)
    """Filled by the first layer that needs them, for all the others."""


class TorchMetadataBuilder(AttentionMetadataBuilder[TorchMetadata]):
    def __init__(
        self, spec: KVCacheSpec, layer_names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, layer_names, config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TorchMetadata:
        return TorchMetadata(common_attn_metadata)


class TorchAttention(AttentionImpl[TorchMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: None = None,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes)
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        block_size = kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        tree_chunks: Sequence[TreeChunk] = (),
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        spans = attn_metadata.spans_by_window
        if self.sliding_window not in spans:
            spans[self.sliding_window] = _find_spans(
                attn_metadata.common, kv_cache.shape[2], self.sliding_window, tree_chunks
            )
        for span in spans[self.sliding_window]:
            blocks = kv_cache.transpose(1, 2).index_select(0, span.blocks)
            cached = blocks.flatten(0, 1)[: span.mask.shape[1]]
            keys, values = cached.transpose(0, 1).split(self.head_size, -1)
            queries = query[span.rows].transpose(0, 1)
            output[span.rows] = self._attend(queries, keys, values, span).transpose(0, 1)
        return output

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, span: _Span
    ) -> torch.Tensor:
        """All tensors are [heads, tokens, head]."""
        bias = span.mask
        if self.alibi_slopes is not None:
            bias = bias - self.alibi_slopes[:, None, None] * span.distances
        bias = bias.to(queries.dtype)
        if not self.logits_soft_cap:
            return scaled_dot_product_attention(
                queries[None], keys[None], values[None], bias, scale=self.scale, enable_gqa=True
            )[0]
        keys, values = (x.repeat_interleave(len(queries) // len(x), 0) for x in (keys, values))
        scores = queries @ keys.mT * (self.scale / self.logits_soft_cap)
        return (scores.tanh() * self.logits_soft_cap + bias).softmax(-1) @ values


def _find_spans(
    batch: CommonAttentionMetadata,
    block_size: int,
    window: int | None,
    tree_chunks: Sequence[TreeChunk],
) -> list[_Span]:
    chunks = {chunk.batch_index: chunk for chunk in tree_chunks}
    starts = batch.query_start_loc_cpu.tolist()
    spans = []
    for index, seq_len in enumerate(batch.seq_lens.tolist()):
        first_query = seq_len - (starts[index + 1] - starts[index])
        # Blocks wholly behind the window may have been given to another request.
        first_block = max(first_query - window + 1, 0) // block_size if window else 0
        query_indices = torch.arange(first_query, seq_len, dtype=torch.int32)
        key_indices = torch.arange(first_block * block_size, seq_len, dtype=torch.int32)
        distances = query_indices[:, None] - key_indices
        sees = (distances >= 0) & (distances < (window or seq_len))
        if chunk := chunks.get(index):
            tree_mask = chunk.request.tree.mask(chunk.start, chunk.stop)
            sees[chunk.start - chunk.stop :, -chunk.stop :] = torch.from_numpy(tree_mask)
        blocks = batch.block_table_tensor[index, first_block : -(-seq_len // block_size)]
        rows = slice(starts[index], starts[index + 1])
        spans.append(_Span(rows, blocks, distances, torch.where(sees, 0.0, -torch.inf)))
    return spans


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchMetadataBuilder]:
        return TorchMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
