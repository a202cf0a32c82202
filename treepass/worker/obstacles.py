"""What stops an engine from running the tree pass exactly, or from drafting."""

from collections.abc import Iterator
from inspect import signature
from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from treepass.config.obstacles import adapts_head
from treepass.worker.layers.recurrence import RECURRENT_LAYERS
from treepass.worker.layers.settings import FP8_DTYPES

# Their caches are all [blocks, KV heads, block, key + value].
_KNOWN_BACKENDS = {
    "CPU_ATTN",
    "FLASH_ATTN",
    "FLASHINFER",
    "TRITON_ATTN",
    "TRITON_FLASH_ATTN",
    "TRITON_FLASHINFER",
}
_KNOWN_CACHE_TYPES = {"auto", "float16", "bfloat16", *FP8_DTYPES}
# The arguments of a backend's constructor that the tree's mask follows.
_KNOWN_OPTIONS = {
    "num_heads",
    "head_size",
    "scale",
    "num_kv_heads",
    "alibi_slopes",
    "sliding_window",
    "kv_cache_dtype",
    "logits_soft_cap",
    "attn_type",
    "kv_sharing_target_layer_name",
    "sinks",
}


def find_drafter_obstacles(runner: GPUModelRunner) -> list[str]:
    """What stops an engine from decoding into cache blocks of our choosing."""
    checks = _check_cache_layout(runner) | {"vLLM's own speculation": runner.speculative_config}
    return [name for name, is_present in checks.items() if is_present]


def list_layers(runner: GPUModelRunner) -> list[AttentionLayerBase]:
    """The target's layers in which tokens meet, without those of vLLM's own drafter."""
    layers = get_layers_from_vllm_config(runner.vllm_config, AttentionLayerBase)  # type: ignore[type-abstract]
    drafters = getattr(runner.speculator, "draft_attn_layer_names", ())
    return [layer for name, layer in layers.items() if name not in drafters]


def find_obstacles(runner: GPUModelRunner) -> list[str]:
    """Ask once the cache exists."""
    obstacles = [name for layer in list_layers(runner) for name in _in_layer(layer)]
    return list(dict.fromkeys(obstacles or _in_engine(runner)))


def _in_layer(layer: Any) -> Iterator[str]:
    if type(layer) in (Attention, ChunkedLocalAttention):
        if (backend := layer.attn_backend.get_name()) not in _KNOWN_BACKENDS:
            yield f"the {backend} attention backend"
        if layer.kv_cache_dtype not in _KNOWN_CACHE_TYPES:
            yield f"a KV cache in {layer.kv_cache_dtype}"
        yield from (f"the attention option {name}" for name in find_unknown_options(layer))
    elif type(layer) not in RECURRENT_LAYERS:
        yield f"{type(layer).__name__} layers"
    elif getattr(layer, "ssm_state_quantized", False):
        yield "a quantised recurrent state"


def find_unknown_options(layer: Any) -> Iterator[str]:
    """Any of them may change which keys a row sees, or how much each counts."""
    for impl in layer.impl.get_impl_variants():
        for name, parameter in signature(impl.__init__).parameters.items():
            is_default = hasattr(impl, name) and repr(getattr(impl, name)) == repr(
                parameter.default
            )
            if not (name in _KNOWN_OPTIONS or is_default):
                yield name
    if layer.attn_type != AttentionType.DECODER:
        yield "attn_type"
    if getattr(layer, "doc_range_segments", False):
        yield "doc_range_segments"


def _in_engine(runner: GPUModelRunner) -> Iterator[str]:
    config = runner.vllm_config
    checks = _check_cache_layout(runner) | {
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "microbatches": runner.ubatch_runner,
        "LoRA on the output head": adapts_head(config),
        "a KV connector": config.kv_transfer_config,
        "the attention option rswa_window": config.model_config.rswa_window is not None,
        "fuse_attn_quant": config.compilation_config.pass_config.fuse_attn_quant,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
    }
    yield from (name for name, is_present in checks.items() if is_present)


def _check_cache_layout(runner: GPUModelRunner) -> dict[str, object]:
    state, parallel = type(runner.model_state), runner.parallel_config
    return {
        state.__name__: state not in (DefaultModelState, MambaHybridModelState),
        "pipeline or context parallelism": parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1,
        "use_replayssm": runner.cache_config.use_replayssm,
    }
