import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from vllm.v1.engine.async_llm import AsyncLLM

from decision.calibration.profile import Weights
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor
from decision.scoring.model import Model
from tokentree import Fork, TreeQuery
from treepass.config import EngineFeatures, build_config
from treepass.frontend.load import EngineLoad
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.frontend.vocabulary import check_same_vocabulary
from treepass.frontend.weights import identify_weights

logger = logging.getLogger("treeserve")


@dataclass(frozen=True)
class Engine:
    """A running vLLM engine, and the fastest scorer that is exact for its model."""

    llm: AsyncLLM
    scorer: TreeScorer | BranchScorer
    tokenizer: PreTrainedTokenizerBase
    load: EngineLoad
    draft_obstacles: list[str]
    """Empty if it can verify drafts as it generates."""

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
        config, draft_obstacles = build_config(model, engine_args, features)
        tokenizer = AutoTokenizer.from_pretrained(
            config.model_config.tokenizer,
            revision=config.model_config.tokenizer_revision,
            trust_remote_code=config.model_config.trust_remote_code,
        )
        if features.drafter_args:
            check_same_vocabulary(tokenizer, features.drafter_args)
        load = EngineLoad()
        llm = AsyncLLM.from_vllm_config(
            config,
            stat_loggers=[lambda *_: load],
            disable_log_stats=engine_args.get("disable_log_stats", True),
        )
        load.replace_prometheus(llm)
        try:
            engine = cls(llm, await _choose_scorer(llm, scorer), tokenizer, load, draft_obstacles)
            has_trees = (
                features.drafter_args and features.speculation and features.speculation.paths > 1
            )
            if has_trees and not isinstance(engine.scorer, TreeScorer):
                raise ValueError("speculation.paths: trees need the tree pass; set paths to 1")
            # Compiles the kernels now, rather than under a user's deadline.
            await engine.scorer.score([0], TreeQuery([Fork((0, 0), (0,)), Fork((0, 1), (0,))]))
        except BaseException:
            llm.shutdown()
            raise
        return engine

    @property
    def tokenizer_spec(self) -> TokenizerSpec:
        return TokenizerSpec.of(self.tokenizer, self.scorer.max_tokens)

    @property
    def weights(self) -> Weights:
        return identify_weights(self.llm.model_config)

    def as_executor(self, name: str) -> LocalExecutor:
        """For decisions in this process. `name` is what responses call the model."""
        return LocalExecutor(Model(name, self.weights, Compiler(self.tokenizer_spec)), self.scorer)

    @property
    def step_tokens(self) -> int:
        """The most tokens in one forward pass."""
        return self.llm.vllm_config.scheduler_config.max_num_batched_tokens

    @property
    def vocab_size(self) -> int:
        return self.llm.model_config.get_vocab_size()

    @property
    def is_dead(self) -> bool:
        return self.llm.errored

    def shutdown(self) -> None:
        self.llm.shutdown()


async def _choose_scorer(llm: AsyncLLM, wanted: str) -> TreeScorer | BranchScorer:
    if wanted == "branch":
        logger.info("Scoring with a request per branch, as configured.")
        return BranchScorer(llm)
    obstacles = ", ".join((await llm.collective_rpc("list_obstacles"))[0])
    if not obstacles:
        logger.info("Scoring with the tree pass.")
        return TreeScorer(llm)
    if wanted == "tree":
        raise ValueError(f"scorer: the tree pass is not exact with {obstacles}; use auto or branch")
    logger.warning(
        "Scoring with a request per branch: the tree pass is not exact with %s.", obstacles
    )
    return BranchScorer(llm)
