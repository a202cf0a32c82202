import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from tokentree import Fork, TreeQuery
from treepass.scorers import BranchScorer, TreeScorer

logger = logging.getLogger("treeserve")

_DEFAULTS = {"max_logprobs": MAX_LOGPROB_TOKEN_IDS, "disable_log_stats": True}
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


@dataclass(frozen=True)
class Engine:
    """A running vLLM engine, and the fastest scorer that is exact for its model."""

    llm: AsyncLLM
    scorer: TreeScorer | BranchScorer
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    async def start(
        cls,
        model: str,
        engine_args: Mapping[str, Any],
        scorer: Literal["auto", "tree", "branch"] = "auto",
    ) -> Self:
        # Forking a process that holds threads, as Ray's and PyTorch's do, can deadlock.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        config = _build_config(model, engine_args)
        tokenizer = AutoTokenizer.from_pretrained(
            config.model_config.tokenizer,
            revision=config.model_config.tokenizer_revision,
            trust_remote_code=config.model_config.trust_remote_code,
        )
        llm = AsyncLLM.from_vllm_config(
            config, disable_log_stats=(_DEFAULTS | dict(engine_args))["disable_log_stats"]
        )
        try:
            engine = cls(llm, await _choose_scorer(llm, scorer), tokenizer)
            # Compiles the kernels now, rather than under a user's deadline.
            await engine.scorer.score([0], TreeQuery([Fork((0, 0), (0,)), Fork((0, 1), (0,))]))
        except BaseException:
            llm.shutdown()
            raise
        return engine

    @property
    def is_dead(self) -> bool:
        return self.llm.errored

    def shutdown(self) -> None:
        self.llm.shutdown()


def _build_config(model: str, engine_args: Mapping[str, Any]) -> VllmConfig:
    if reserved := sorted(_RESERVED_ARGS & engine_args.keys()):
        raise ValueError(f"engine_args: treeserve sets {', '.join(reserved)} itself")
    if unknown := sorted(engine_args.keys() - AsyncEngineArgs.__dataclass_fields__.keys()):
        raise ValueError(f"engine_args: vLLM has no argument named {', '.join(unknown)}")
    is_cpu = current_platform.is_cpu()
    args: dict[str, Any] = {**_DEFAULTS, **(_CPU_DEFAULTS if is_cpu else {}), **engine_args}
    if 0 <= args["max_logprobs"] < MAX_LOGPROB_TOKEN_IDS:
        raise ValueError(f"engine_args: max_logprobs must be at least {MAX_LOGPROB_TOKEN_IDS}")
    worker = "treepass.cpu.worker.CpuTreeWorker" if is_cpu else "treepass.worker.TreeWorker"
    config = AsyncEngineArgs(model=model, worker_cls=worker, **args).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    cache = config.cache_config
    if not (cache.user_specified_block_size or config.model_config.use_mla):
        cache.block_size, cache.user_specified_block_size = _BLOCK_SIZE, True
    # vLLM has only now settled whether scheduling is asynchronous.
    scheduling = config.scheduler_config
    scheduler = "AsyncTreeScheduler" if scheduling.async_scheduling else "TreeScheduler"
    scheduling.scheduler_cls = f"treepass.scheduler.{scheduler}"
    return config


async def _choose_scorer(llm: AsyncLLM, wanted: str) -> TreeScorer | BranchScorer:
    if wanted == "branch":
        logger.info("Scoring with a request per branch, as configured.")
        return BranchScorer(llm)
    obstacles = ", ".join((await llm.collective_rpc("enable_tree_pass"))[0])
    if not obstacles:
        logger.info("Scoring with the tree pass.")
        return TreeScorer(llm)
    if wanted == "tree":
        raise ValueError(f"scorer: the tree pass is not exact with {obstacles}; use auto or branch")
    logger.warning(
        "Scoring with a request per branch: the tree pass is not exact with %s.", obstacles
    )
    return BranchScorer(llm)
