"""Our defaults for engine arguments, by device."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from vllm.config import ModelConfig
from vllm.config.lora import MaxLoRARanks
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from treepass.config.cards import has_only_large_cards, has_only_small_cards
from treepass.config.obstacles import has_recurrent_layers
from treepass.models.adapters import Adapter

_EVERYWHERE = {
    "max_logprobs": MAX_LOGPROB_TOKEN_IDS,
    "max_model_len": -1,  # as much of the model's window as the cache holds
    "mm_processor_cache_gb": 0,  # few images come twice, and the prefix cache has those
}
_ON_CPUS = {
    # `choose_arithmetic` may still round the large products, which take nearly all the time.
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2 * 2**30,
}
_GRAPH_ARGS = {"compilation_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"}
# vLLM would capture 51 sizes up to 512, and again for each depth of draft. Each graph takes time at
# the start and memory from the cache, while padding to a product's next tile costs almost nothing.
_DECODE_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 513, 64)]
_PREFILL_SIZES = [8, *range(16, 256, 16), *range(256, 1024, 64), *range(1024, 2049, 256)]
# A narrow hybrid has so many small kernels that launching them outlasts even these steps.
_NARROW_WIDTH, _LONG_PREFILL_SIZES = 3072, [*range(2176, 4097, 128)]
# Each takes memory on the device. Others wait their turn on the host.
_MAX_ADAPTERS_IN_STEP = 8


def add_adapter_defaults(
    engine_args: Mapping[str, Any], adapters: Collection[Adapter]
) -> dict[str, Any]:
    rank = max(adapter.rank for adapter in adapters)
    in_step = engine_args.get("max_loras", min(len(adapters), _MAX_ADAPTERS_IN_STEP))
    defaults = {
        "enable_lora": True,
        "max_lora_rank": min(
            (size for size in get_args(MaxLoRARanks) if size >= rank), default=rank
        ),
        "max_loras": in_step,
        "max_cpu_loras": max(len(adapters), in_step),
    }
    return {**defaults, **engine_args}


def add_cpu_defaults(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    return {**_EVERYWHERE, **_ON_CPUS, **engine_args}


def add_gpu_defaults(
    engine_args: Mapping[str, Any], model: ModelConfig | None = None
) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(_EVERYWHERE)
    is_narrow = model and has_recurrent_layers(model) and model.get_hidden_size() <= _NARROW_WIDTH
    sizes = _PREFILL_SIZES + (_LONG_PREFILL_SIZES if is_narrow else [])
    max_tokens = sizes[-1] if has_only_large_cards() else 512
    if has_only_small_cards():
        # Its cache holds few sequences, and its longer steps are too slow to gain from a graph.
        defaults["max_num_seqs"], max_tokens = 32, 64
    if _GRAPH_ARGS.isdisjoint(engine_args):
        defaults["compilation_config"] = {
            "prefill_cudagraph_capture_token_sizes": [n for n in sizes if n <= max_tokens],
            "decode_cudagraph_capture_request_sizes": _DECODE_SIZES,
        }
    return {**defaults, **engine_args}
