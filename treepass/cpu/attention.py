"""A vLLM attention backend in plain PyTorch, over the paged cache, with tree masks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.gpu.input_batch import InputBatch

from treepass.cpu.products import multiply_in_onednn
from treepass.cpu.spans import Batch, KeySpan, find_spans
from treepass.worker.batch import TreeChunk
from treepass.worker.layers.attention import TreeAttention
from treepass.worker.layers.settings import FP8_DTYPES, AttentionSettings

# Fewer take less time than rounding the keys and values does.
_MIN_ROUNDED_ROWS = 32
# Fewer take less time than the calls for each head do.
_MIN_SCORES_BY_HEAD = 2**16


@dataclass
class TorchMetadata(Batch, AttentionMetadata):
    spans_by_window: dict[int | None, list[KeySpan]] = field(default_factory=dict)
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
        batch = common_attn_metadata
        starts, seq_lens = batch.query_start_loc_cpu.tolist(), batch.seq_lens.tolist()
        return TorchMetadata(starts, seq_lens, batch.block_table_tensor)


@dataclass(eq=False)
class TorchAttention(AttentionImpl[TorchMetadata]):
    num_heads: int
    head_size: int
    scale: float
    num_kv_heads: int | None = None
    alibi_slopes: list[float] | torch.Tensor | None = None
    sliding_window: int | None = None
    kv_cache_dtype: str = "auto"
    logits_soft_cap: float | None = None
    attn_type: str = "decoder"
    kv_sharing_target_layer_name: str | None = None
    sinks: torch.Tensor | None = None
    may_round: ClassVar[bool] = False
    """Whether float32 inputs may be multiplied in bfloat16."""
    prefers_onednn: ClassVar[bool] = False
    """Whether that multiplies float32 faster than PyTorch's fused attention does."""

    def __post_init__(self) -> None:
        if self.alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(self.alibi_slopes)
        self._fp8_dtype = FP8_DTYPES.get(self.kv_cache_dtype)

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        if self._fp8_dtype:
            limit = torch.finfo(self._fp8_dtype).max
            key, value = (
                (x / scale.view(-1, 1)).clamp(-limit, limit).to(self._fp8_dtype).view(torch.uint8)
                for x, scale in ((key, layer._k_scale), (value, layer._v_scale))
            )
            kv_cache = kv_cache.view(torch.uint8)
        # Padding has slot -1, and goes to block 0, which no request reads.
        slots, block_size = slots.clamp(min=0), kv_cache.shape[2]
        entries = torch.cat([key, value], -1)[: len(slots)]
        kv_cache[slots // block_size, :, slots % block_size] = entries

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
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        spans = attn_metadata.spans_by_window
        if self.sliding_window not in spans:
            spans[self.sliding_window] = find_spans(
                attn_metadata, kv_cache.shape[2], self.sliding_window
            )
        for span in spans[self.sliding_window]:
            blocks = kv_cache.transpose(1, 2).index_select(0, span.block_indices)
            cached = blocks.flatten(0, 1)[: span.mask.shape[1]]
            keys, values = cached.transpose(0, 1).split(self.head_size, -1)
            if self._fp8_dtype:
                keys, values = (
                    x.view(self._fp8_dtype).to(query.dtype).mul_(scale.view(-1, 1, 1))
                    for x, scale in ((keys, layer._k_scale), (values, layer._v_scale))
                )
            queries = query[span.rows].transpose(0, 1)
            output[span.rows] = self._attend(queries, keys, values, span).transpose(0, 1)
        return output

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, span: KeySpan
    ) -> torch.Tensor:
        """All tensors are [heads, tokens, head]."""
        bias = span.mask
        if isinstance(self.alibi_slopes, torch.Tensor):
            bias = bias - self.alibi_slopes[:, None, None] * span.distances
        if not self.logits_soft_cap and self.sinks is None:
            if self.prefers_onednn and bias.ndim == 2 and bias.numel() >= _MIN_SCORES_BY_HEAD:
                return _attend_by_head(queries * self.scale, keys, values, bias)
            is_rounded = self.may_round and len(span.mask) >= _MIN_ROUNDED_ROWS
            dtype = torch.bfloat16 if is_rounded and self.alibi_slopes is None else queries.dtype
            queries, keys, values = (x[None].to(dtype) for x in (queries, keys, values))
            return scaled_dot_product_attention(
                queries, keys, values, bias.to(dtype), scale=self.scale, enable_gqa=True
            )[0]
        bias = bias.to(queries.dtype)
        keys, values = (x.repeat_interleave(len(queries) // len(x), 0) for x in (keys, values))
        scores = queries @ keys.mT * self.scale
        if cap := self.logits_soft_cap:
            scores = (scores / cap).tanh() * cap
        scores += bias
        log_sums = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            log_sums = log_sums.logaddexp(self.sinks[:, None, None])
        return (scores - log_sums).exp() @ values


def _attend_by_head(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """One key head's scores stay in the processor's cache. oneDNN is slow on strided tensors."""
    grouped = queries.reshape(len(keys), -1, len(mask), queries.shape[-1]).contiguous()
    results = []
    for own_queries, own_keys, own_values in zip(grouped, keys, values, strict=True):
        scores = multiply_in_onednn(own_queries, own_keys.contiguous()).add_(mask)
        results.append(multiply_in_onednn(scores.softmax(-1), own_values.contiguous().T))
    return torch.cat(results)


class MaskedAttention(TreeAttention):
    """The CPU backend is ours, so it takes the tree masks itself."""

    def prepare(self, batch: InputBatch, chunks: list[TreeChunk]) -> None:
        super().prepare(batch, chunks)
        self._batch = batch
        self._metadata: dict[tuple[int, int | None], TorchMetadata] = {}

    def _attend(
        self,
        stock: Callable[..., torch.Tensor],
        settings: AttentionSettings,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: TorchMetadata | None,
        **options: Any,
    ) -> torch.Tensor:
        if self.chunks:
            # vLLM's own would have cut a chunked layer's requests apart, and their trees too.
            batch, table = self._batch, self.block_tables[layer.layer_name]
            if (group := (table.data_ptr(), settings.chunk_size)) not in self._metadata:
                self._metadata[group] = TorchMetadata(
                    batch.query_start_loc_np.tolist(),
                    batch.seq_lens[: batch.num_reqs].tolist(),
                    table,
                    self.chunks,
                    settings.chunk_size,
                )
            metadata = self._metadata[group]
        return stock(layer, query, key, value, kv_cache, metadata, **options)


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

    @classmethod
    def supports_sink(cls) -> bool:
        return True
