import asyncio
import os
import pickle
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import psutil
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from decision.prompt.formats import FormatSpec, FormatWriter
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor, Model
from speculative.protocol import DrafterAddress
from tokentree.log import warn
from treepass.config.arithmetic import Arithmetic
from treepass.config.build import EngineFeatures, build_config
from treepass.config.formats import find_format
from treepass.config.obstacles import can_stop_early
from treepass.config.settings import ARITHMETIC_KEY, STEP_TIME_KEY, get_settings
from treepass.frontend.formats import make_writer
from treepass.frontend.head_start import has_head_start
from treepass.frontend.inputs import EngineInputs
from treepass.frontend.launch import launch_engine
from treepass.frontend.load import EngineLoad, NoPrometheus
from treepass.frontend.reasoner import EngineReasoner
from treepass.frontend.scorer_choice import choose_scorer
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.frontend.tokenizer import check_same_vocabulary, load_tokenizer
from treepass.frontend.vision import find_image_spec
from treepass.frontend.watchdog import CPU_LIMITS, GPU_LIMITS, Watchdog
from treepass.models.weights import identify_weights
from treepass.patches import check_patches, patch
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import StateShape


class _QuietLLM(AsyncLLM):
    def __del__(self) -> None:
        """vLLM's prints a traceback as Python exits. Its client's finaliser stops the core."""


@dataclass(frozen=True)
class Engine:
    """A running vLLM engine, and the fastest scorer that is exact for its model."""

    llm: AsyncLLM
    scorer: TreeScorer | BranchScorer
    tokenizer_spec: TokenizerSpec
    adapters: Mapping[str, str]
    """The digest of each LoRA adapter, by name."""
    load: EngineLoad
    draft_obstacles: list[str]
    """Empty if it can verify drafts as it generates."""
    state_shape: StateShape | None
    """None if its hidden states cannot be read."""
    format: FormatSpec
    writer: FormatWriter
    watchdog: Watchdog
    _watching: asyncio.Task[None]

    @classmethod
    async def start(
        cls,
        model: str,
        engine_args: Mapping[str, Any],
        scorer: Literal["auto", "tree", "branch"] = "auto",
        features: EngineFeatures | None = None,
    ) -> Self:
        # Forking a process that holds threads, as Ray's and PyTorch's do, can deadlock.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        features = features or EngineFeatures()
        check_patches("frontend")
        if has_head_start():
            # vLLM imports itself once more for this, to leave a user's process without CUDA.
            patch(registry, "_run_in_subprocess", lambda inspect: inspect())
        config, draft_obstacles = await asyncio.to_thread(
            build_config, model, engine_args, features
        )
        format_ = find_format(config.model_config)
        tokenizer, tokenizer_spec = await asyncio.to_thread(load_tokenizer, config.model_config)
        if features.drafter_args:
            await asyncio.to_thread(check_same_vocabulary, tokenizer, features.drafter_args)
        load = EngineLoad()
        llm = await launch_engine(
            lambda: _QuietLLM.from_vllm_config(
                config,
                stat_loggers=[lambda *_: load, NoPrometheus],
                disable_log_stats=engine_args.get("disable_log_stats", True),
            )
        )
        try:
            inputs = await EngineInputs.load(llm, features.adapters)
            chosen = await choose_scorer(inputs, scorer, tokenizer)
            has_trees = (
                features.drafter_args and features.speculation and features.speculation.paths > 1
            )
            if has_trees and not isinstance(chosen, TreeScorer):
                raise ValueError("speculation.paths: trees need the tree pass; set paths to 1")
            images = await asyncio.to_thread(find_image_spec, llm)
            shape = await _measure_states(llm) if isinstance(chosen, TreeScorer) else None
            writer = await asyncio.to_thread(make_writer, llm, format_, tokenizer_spec)
            watchdog = await _make_watchdog(llm)
        except BaseException:
            llm.shutdown()
            raise
        watching = asyncio.create_task(watchdog.run())
        wanted, got = tokenizer_spec.max_tokens, llm.model_config.max_model_len
        if got < wanted:
            warn(f"The window is {got:,} tokens, as the cache cannot hold the model's {wanted:,}.")
        tokenizer_spec = replace(tokenizer_spec, max_tokens=chosen.max_tokens, images=images)
        adapters = {name: adapter.digest for name, adapter in features.adapters.items()}
        return cls(
            llm,
            chosen,
            tokenizer_spec,
            adapters,
            load,
            draft_obstacles,
            shape,
            format_,
            writer,
            watchdog,
            watching,
        )

    async def add_drafter(self, pool: str, address: DrafterAddress) -> bool:
        """Gives whether it is connected. An address may be added again and again."""
        replies = await self.llm.collective_rpc("add_drafter", args=(pool, pickle.dumps(address)))
        return any(replies)

    @property
    def inputs(self) -> EngineInputs:
        return self.scorer.inputs

    @property
    def weights(self) -> Weights:
        config = self.llm.model_config
        commit = getattr(config.revision, "resolved", config.revision)
        quantization = "int8" if self.arithmetic == "int8" else config.quantization
        return identify_weights(config.model, commit, quantization)

    def as_executor(self, name: str) -> LocalExecutor:
        """For decisions in this process. `name` is what responses call the model."""
        model = Model(
            name,
            self.weights,
            Compiler(self.tokenizer_spec),
            adapters=self.adapters,
            state_shape=self.state_shape,
            format=self.format,
        )
        return LocalExecutor(model, self.scorer, EngineReasoner(self.inputs), self.writer)

    @property
    def step_tokens(self) -> int:
        """The most tokens in one forward pass."""
        return self.llm.vllm_config.scheduler_config.max_num_batched_tokens

    @property
    def step_s(self) -> float | None:
        """How long a step is meant to take, where steps are sized by time."""
        return get_settings(self.llm.vllm_config).get(STEP_TIME_KEY)

    @property
    def arithmetic(self) -> Arithmetic | None:
        """On CPUs."""
        return get_settings(self.llm.vllm_config).get(ARITHMETIC_KEY)

    @property
    def dtype(self) -> str:
        return str(self.llm.model_config.dtype)

    @property
    def vocab_size(self) -> int:
        return self.llm.model_config.get_vocab_size()

    @property
    def is_dead(self) -> bool:
        return self.llm.errored

    def shutdown(self) -> None:
        self._watching.cancel()
        self.llm.shutdown()


def has_gpu() -> bool:
    return not current_platform.is_cpu()


async def _measure_states(llm: AsyncLLM) -> StateShape | None:
    config, num_layers = llm.model_config, min(await llm.collective_rpc("count_tappable_layers"))
    if not num_layers:
        return None
    width, stops_early = config.get_hidden_size(), can_stop_early(config)
    return StateShape(num_layers=num_layers, width=width, stops_early=stops_early)


async def _make_watchdog(llm: AsyncLLM) -> Watchdog:
    cores = llm.engine_core.resources.engine_manager.processes
    # Ranks that are Ray actors are not the core's children, and may be on other hosts.
    ranks = await llm.collective_rpc("locate")
    near = [pid for host, pid in ranks if host == socket.gethostname()]
    limits = GPU_LIMITS if has_gpu() else CPU_LIMITS
    return Watchdog(
        llm.is_paused,
        [psutil.Process(pid) for pid in {*near, *(core.pid for core in cores)}],
        limits if len(near) == len(ranks) else replace(limits, idle=None),
    )
