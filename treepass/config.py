"""From a user's engine arguments to vLLM's config."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.usage.usage_lib import UsageContext

_DEFAULTS = {"max_logprobs": MAX_LOGPROB_TOKEN_IDS}
_CPU_DEFAULTS = {
    # Most CPUs emulate bfloat16, several times slower.
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2 * 2**30,
    "max_model_len": -1,  # as much of the model's window as the cache holds
}
# Every context recomputes the prefix's last, partial block, so blocks should be small.
_BLOCK_SIZE = 16
_RESERVED_ARGS = {"model", "worker_cls", "scheduler_cls", "logprobs_mode"}


def build_config(model: str, engine_args: Mapping[str, Any]) -> VllmConfig:
    if reserved := sorted(_RESERVED_ARGS & engine_args.keys()):
        raise ValueError(f"engine_args: treeserve sets {', '.join(reserved)} itself")
    if unknown := sorted(engine_args.keys() - AsyncEngineArgs.__dataclass_fields__.keys()):
        raise ValueError(f"engine_args: vLLM has no argument named {', '.join(unknown)}")
    is_cpu = current_platform.is_cpu()
    args: dict[str, Any] = {**_DEFAULTS, **(_CPU_DEFAULTS if is_cpu else {}), **engine_args}
    if 0 <= args["max_logprobs"] < MAX_LOGPROB_TOKEN_IDS:
        raise ValueError(f"engine_args: max_logprobs must be at least {MAX_LOGPROB_TOKEN_IDS}")
    worker = "treepass.cpu.worker.CpuTreeWorker" if is_cpu else "treepass.worker.TreeWorker"
    parsed = AsyncEngineArgs(model=model, worker_cls=worker, **args)
    _build_sections(parsed)
    config = parsed.create_engine_config(UsageContext.OPENAI_API_SERVER)
    cache = config.cache_config
    if not (cache.user_specified_block_size or config.model_config.use_mla):
        cache.block_size, cache.user_specified_block_size = _BLOCK_SIZE, True
    # vLLM has only now settled whether scheduling is asynchronous.
    scheduling = config.scheduler_config
    scheduler = "AsyncTreeScheduler" if scheduling.async_scheduling else "TreeScheduler"
    scheduling.scheduler_cls = f"treepass.scheduler.{scheduler}"
    return config


def _build_sections(args: AsyncEngineArgs) -> None:
    """vLLM's command line turns every mapping into its config class; its Python API, only some."""
    for field in fields(args):
        value = getattr(args, field.name)
        for kind in get_args(field.type) or [field.type]:
            if isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind):
                setattr(args, field.name, kind(**value))
