"""From a user's engine arguments to vLLM's config."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, get_args

from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.usage.usage_lib import UsageContext

from speculative.options import SpeculationOptions
from treepass import SPECULATIVE_METHOD, register_speculation
from treepass.config.arithmetic import choose_arithmetic
from treepass.config.defaults import add_adapter_defaults, add_cpu_defaults, add_gpu_defaults
from treepass.config.obstacles import find_draft_obstacles, has_recurrent_layers
from treepass.config.settings import ARITHMETIC_KEY, IS_DRAFTER_KEY, SHARED_STEP_KEY, STEP_TIME_KEY
from treepass.messages.step import MAX_VERIFIED_ROWS
from treepass.models.adapters import Adapter

# Every context recomputes the prefix's last, partial block, so blocks should be small.
_BLOCK_SIZE = 16
_RESERVED_ARGS = {"model", "worker_cls", "scheduler_cls", "logprobs_mode"}
# A prefill this long takes about as long as two decode steps, whatever the model's size. On a GPU
# it leaves the streams room in the largest CUDA graph, of 512 tokens.
_SHARED_STEP_TOKENS, _CPU_SHARED_STEP_TOKENS = 384, 64
# A full step can take a CPU minutes, which a new request would have to wait. A shorter one spends
# too much of its time on reading the weights and the prefix's keys.
_CPU_STEP_S = 2.0


@dataclass(frozen=True)
class EngineFeatures:
    """What an engine does beside scoring trees."""

    speculation: SpeculationOptions | None = None
    """The largest drafts that it must take, if its model can take any."""
    drafter_args: Mapping[str, Any] | None = None
    """The engine arguments and `model` of its drafter, which it then has to be able to serve."""
    shared_step_tokens: int | None = None
    is_drafter: bool = False
    adapters: Mapping[str, Adapter] = field(default_factory=dict)


def build_config(
    model: str, engine_args: Mapping[str, Any], features: EngineFeatures
) -> tuple[VllmConfig, list[str]]:
    """Also gives all that stops the engine from verifying drafts."""
    is_cpu = current_platform.is_cpu()
    if features.adapters:
        engine_args = add_adapter_defaults(engine_args, features.adapters.values())
    if is_cpu:
        args = _parse(model, add_cpu_defaults(engine_args))
        arithmetic = choose_arithmetic(engine_args, features.is_drafter)
        args.additional_config |= {ARITHMETIC_KEY: arithmetic}
        if arithmetic == "int8":
            args.quantization = None  # vLLM has no method of this name
    elif engine_args.get("quantization") == "int8":
        raise ValueError("engine_args: quantization int8 is for CPUs; on a GPU, use fp8")
    else:
        shape = _parse(model, add_gpu_defaults(engine_args)).create_model_config()
        args = _parse(model, add_gpu_defaults(engine_args, shape))
    args.worker_cls = (
        "treepass.cpu.worker.CpuTreeWorker" if is_cpu else "treepass.worker.gpu_worker.TreeWorker"
    )
    if features.is_drafter:
        args.additional_config |= {IS_DRAFTER_KEY: True}
    default_step = _CPU_SHARED_STEP_TOKENS if is_cpu else _SHARED_STEP_TOKENS
    args.additional_config |= {SHARED_STEP_KEY: features.shared_step_tokens or default_step}
    is_step_set = "max_num_batched_tokens" in engine_args or args.enable_chunked_prefill is False
    if is_cpu and not is_step_set:
        args.additional_config |= {STEP_TIME_KEY: _CPU_STEP_S}

    config = deepcopy(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    options = features.speculation
    obstacles = find_draft_obstacles(config)
    if not (options and options.max_depth):
        obstacles.append("a max_depth of 0")
    elif not obstacles:
        if options.paths > 1 and has_recurrent_layers(config.model_config):
            if features.drafter_args:
                raise ValueError(
                    "speculation.paths: recurrent layers take no trees; set paths to 1"
                )
            options = options.model_copy(update={"paths": 1})
        register_speculation()
        args.speculative_config = _speculative_config(options, config.scheduler_config.max_num_seqs)
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if obstacles and features.drafter_args:
        raise ValueError(f"draft: the target cannot verify drafts with {', '.join(obstacles)}")

    _choose_blocks(config)
    # vLLM has only now settled whether scheduling is asynchronous.
    prefix = "Async" if config.scheduler_config.async_scheduling else ""
    if features.is_drafter:
        scheduler = f"drafter.host.{prefix}HostScheduler"
    elif obstacles:
        scheduler = f"scheduler.tree.{prefix}TreeScheduler"
    else:
        scheduler = f"scheduler.draft.{prefix}DraftScheduler"
    config.scheduler_config.scheduler_cls = f"treepass.{scheduler}"
    return config, obstacles


def _parse(model: str, engine_args: dict[str, Any]) -> AsyncEngineArgs:
    if reserved := sorted(_RESERVED_ARGS & engine_args.keys()):
        raise ValueError(f"engine_args: treeserve sets {', '.join(reserved)} itself")
    if unknown := sorted(engine_args.keys() - AsyncEngineArgs.__dataclass_fields__.keys()):
        raise ValueError(f"engine_args: vLLM has no argument named {', '.join(unknown)}")
    if 0 <= engine_args["max_logprobs"] < MAX_LOGPROB_TOKEN_IDS:
        raise ValueError(f"engine_args: max_logprobs must be at least {MAX_LOGPROB_TOKEN_IDS}")
    args = AsyncEngineArgs(model=model, **deepcopy(engine_args))
    # vLLM's command line turns every mapping into its config class; its Python API, only some.
    for argument in fields(args):
        value = getattr(args, argument.name)
        for kind in get_args(argument.type) or [argument.type]:
            if isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind):
                setattr(args, argument.name, kind(**value))
    return args


def _choose_blocks(config: VllmConfig) -> None:
    cache, model = config.cache_config, config.model_config
    if cache.user_specified_block_size or model.use_mla:
        return
    cache.block_size, cache.user_specified_block_size = _BLOCK_SIZE, True
    # vLLM grows a hybrid's blocks to hundreds of tokens, which every context would compute again.
    # It can match less than a block, unless some layers have a window.
    can_match_less = model.is_hybrid and not model.get_sliding_window()
    if can_match_less and cache.enable_prefix_caching and not cache.prefix_match_unit:
        cache.prefix_match_unit, cache.enable_mamba_shared_prefix_checkpoint = _BLOCK_SIZE, True


def _speculative_config(options: SpeculationOptions, max_batch_size: int) -> dict[str, Any]:
    """Larger batches get shallower drafts. Each depth keeps a range of batch sizes, because vLLM
    captures CUDA graphs only for those that have one."""
    ranges, first = [], 1
    for depth in range(options.max_depth, 0, -1):
        last = max(first, min(MAX_VERIFIED_ROWS // (depth + 1), max_batch_size - depth))
        ranges.append((first, last, depth))
        first = last + 1
    return {
        "method": SPECULATIVE_METHOD,
        "num_speculative_tokens": options.max_draft_tokens,
        "num_speculative_tokens_per_batch_size": [*ranges, (first, first, 0)],
    }
