"""Mends two of vLLM's builders of attention metadata."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker.utils import AttentionGroup

from treepass.patches import wrap


def mend_builders(attn_groups: Iterable[Iterable[AttentionGroup]]) -> None:
    builders: list[Any] = [
        builder for groups in attn_groups for group in groups for builder in group.metadata_builders
    ]
    for builder in builders:
        if isinstance(builder, BaseMambaAttentionMetadataBuilder):
            capture = partial(_capture_any_depth, builder.num_spec_tokens)
            wrap(builder, "build_for_cudagraph_capture", capture)
        elif isinstance(builder, TritonAttentionMetadataBuilder):
            wrap(builder, "build", _build_with_plain_length)


def _capture_any_depth(
    max_depth: int, stock: Callable[..., Any], batch: CommonAttentionMetadata
) -> Any:
    """vLLM captures a graph for each depth of draft, and Mamba's builder asserts the deepest.

    Its kernels read each request's length from the device, so the length here is only a bound.
    """
    return stock(batch.replace(max_query_len=max(batch.max_query_len, 1 + max_depth)))


def _build_with_plain_length(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Chunked attention, as Llama 4 has, gives a NumPy integer. Comparing that gives a NumPy
    boolean, on which Triton cannot compile an `if`."""
    metadata = stock(*args, **kwargs)
    metadata.max_query_len = int(metadata.max_query_len)
    return metadata
