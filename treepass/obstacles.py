"""What stops an engine from running the tree pass exactly, or from verifying drafts."""

from collections.abc import Iterator

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from treepass import SPECULATIVE_METHOD

# Their caches are all [blocks, KV heads, block, 2 * head], keys before values.
_KNOWN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN"}


def find_draft_obstacles(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    checks = {
        "recurrent layers": model.is_hybrid or model.is_attention_free or model.has_inner_state,
        "pipeline or context parallelism": parallel.world_size != parallel.tensor_parallel_size,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "watermarking": config.watermark_config,
        "trace replay or sampling masks": model.enable_trace_replay or model.return_sampling_mask,
        "vLLM's own speculation": config.speculative_config,
    }
    return [name for name, is_present in checks.items() if is_present]


def find_obstacles(runner: GPUModelRunner) -> list[str]:
    """The tree pass needs tokens to meet only in plain attention. Ask once the cache exists."""
    layers = get_layers_from_vllm_config(runner.vllm_config, AttentionLayerBase)  # type: ignore[type-abstract]
    obstacles = [name for layer in layers.values() for name in _in_layer(layer, runner)]
    return list(dict.fromkeys(obstacles or _in_engine(runner)))


def _in_layer(layer: AttentionLayerBase, runner: GPUModelRunner) -> Iterator[str]:
    if type(layer) is not Attention:
        yield f"{type(layer).__name__} layers"
        return
    backend = layer.attn_backend.get_name()
    checks = {
        f"the {backend} attention backend": backend not in _KNOWN_BACKENDS,
        "a sliding window": (layer.sliding_window or runner.max_model_len) < runner.max_model_len,
        "soft-capped attention": getattr(layer.impl, "logits_soft_cap", None),
        "ALiBi": getattr(layer.impl, "alibi_slopes", None) is not None,
        "attention sinks": layer.has_sink,
        "a quantised KV cache": layer.kv_cache_torch_dtype != runner.dtype,
        "unequal key and value sizes": layer.head_size != layer.head_size_v,
    }
    yield from (name for name, is_present in checks.items() if is_present)


def _in_engine(runner: GPUModelRunner) -> Iterator[str]:
    config, state = runner.vllm_config, runner.model_state
    parallel, compilation = config.parallel_config, config.compilation_config
    layers = get_layers_from_vllm_config(config, Attention).values()
    block_sizes = runner.block_tables.block_sizes
    checks = {
        f"{type(state).__name__}": type(state) is not DefaultModelState,
        "multi-dimensional rotary positions": getattr(state, "rope_state", None),
        "layers with different caches": len(block_sizes) != 1
        or len({layer.num_heads // layer.num_kv_heads for layer in layers}) != 1,
        "cache blocks that the backend subdivides": runner.kernel_block_sizes != block_sizes,
        "microbatches": runner.ubatch_runner,
        "attention fused with quantisation": compilation.pass_config.fuse_attn_quant,
        "pipeline or context parallelism": parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "a KV connector": config.kv_transfer_config,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "vLLM's own speculation": config.speculative_config
        and config.speculative_config.custom_method != SPECULATIVE_METHOD,
    }
    yield from (name for name, is_present in checks.items() if is_present)
