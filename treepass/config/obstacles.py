"""What a config alone shows an engine to be unable to do."""

from vllm.config import ModelConfig, VllmConfig


def has_recurrent_layers(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def can_stop_early(model: ModelConfig) -> bool:
    """A skipped recurrent layer would keep stale bytes for a state, which need not be numbers."""
    return not has_recurrent_layers(model)


def find_draft_obstacles(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    checks = {
        "use_replayssm": config.cache_config.use_replayssm,
        "pipeline or context parallelism": parallel.world_size != parallel.tensor_parallel_size,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "LoRA on the output head": adapts_head(config),
        "watermarking": config.watermark_config,
        "trace replay or sampling masks": model.enable_trace_replay or model.return_sampling_mask,
        "vLLM's own speculation": config.speculative_config,
    }
    return [name for name, is_present in checks.items() if is_present]


def adapts_head(config: VllmConfig) -> bool:
    """vLLM maps adapters only to the rows that it samples itself."""
    if (lora := config.lora_config) is None:
        return False
    if lora.target_modules is None:
        return lora.enable_embedding_modules
    return any("lm_head" in name for name in lora.target_modules)
