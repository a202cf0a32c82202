import hashlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from decision import DecisionError, InvalidRequestError
from decision.dialect import Dialect
from deployments.autoscaling import Peak
from deployments.budget import Budget
from deployments.config import TargetConfig
from deployments.draft_pool import DraftPool
from deployments.logits import fetch_logits
from deployments.messages import GenerationWork, ModelInfo, Parcel, Refusal, VerifyWork
from deployments.metrics import TargetMetrics
from deployments.model_replica import ModelReplica
from speculative import SpeculationOptions
from speculative.checks import DraftError, check_draft
from speculative.request import VerifyRequest, VerifyResponse
from tokentree import Scores
from tokentree.tasks import map_concurrently

logger = logging.getLogger("treeserve")

Reply = TypeVar("Reply")
_SCORE_MOVING_ARGS = ("revision", "dtype", "quantization")


class Target(ModelReplica):
    """One replica of the model. It scores, verifies and generates, and knows no schemas."""

    async def __init__(  # type: ignore[misc]
        self,
        config: TargetConfig,
        engine_args: dict[str, Any],
        speculation: SpeculationOptions,
        drafter_args: dict[str, Any] | None = None,
        draft: DeploymentHandle[Any] | None = None,
    ) -> None:
        super().__init__()
        from treepass.checker import DraftChecker
        from treepass.config import Duties
        from treepass.engine import Engine
        from treepass.generator import Generator
        from treepass.relay import Relay

        duties = Duties(speculation, drafter_args, config.shared_step_tokens)
        self._engine = engine = await Engine.start(config.model, engine_args, config.scorer, duties)
        self._budget = Budget(config.budget_tokens or max(1, engine.step_tokens // 2))
        dialect = Dialect.of(engine.tokenizer, engine.scorer.max_tokens)
        identity = [config.model, config.name, dialect, *map(engine_args.get, _SCORE_MOVING_ARGS)]
        model_id = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._info = ModelInfo(model_id, config.served_name, dialect, self._budget.max_tokens)
        self._queued_tokens, self._generations = Peak(), Peak()
        self._metrics = metrics = TargetMetrics()

        self._speculation = speculation
        self._relay = Relay(DraftPool(draft).draft_all) if draft else None
        self._checker = DraftChecker(engine.scorer)
        self._generator = Generator(
            engine,
            config.served_name,
            metrics.count_yield,
            config.tool_parser,
            config.chat_template,
        )

    async def describe(self) -> ModelInfo:
        return self._info

    async def score(self, parcel: Parcel) -> list[Scores] | Refusal | DecisionError:
        if parcel.model_id != self._info.id and not self._engine.is_dead:
            return Refusal("other_model", self._replica_id)
        with self._queued_tokens.add(parcel.backlog_tokens):
            return await self._guard(lambda: self._score(parcel))

    async def verify(self, work: VerifyWork) -> VerifyResponse | Refusal | DecisionError:
        return await self._guard(lambda: self._verify(work.request))

    async def generate(self, work: GenerationWork) -> AsyncGenerator[str | Refusal | DecisionError]:
        address = self._relay.address if self._relay else None
        chunks = self._generator.generate(work.generation, self._speculation, address)
        with self._generations.add(1):
            async with aclosing(chunks):
                while chunk := await self._guard(lambda: anext(chunks, "")):
                    yield chunk
                    if not isinstance(chunk, str):
                        return

    async def _guard(self, run: Callable[[], Awaitable[Reply]]) -> Reply | Refusal | DecisionError:
        if self._engine.is_dead:
            return Refusal("engine_was_dead", self._replica_id)
        try:
            return await run()
        except InvalidRequestError as error:
            return error
        except Exception:
            logger.exception("A call failed.")
            return Refusal("engine_died" if self._engine.is_dead else "failed", self._replica_id)

    async def _score(self, parcel: Parcel) -> list[Scores]:
        shard, costs = parcel.shard, parcel.shard.costs

        async def score_context(index: int) -> Scores:
            async with self._budget.hold(costs[index], parcel.job_tokens):
                tokens = shard.prefix + shard.contexts[index]
                scores = await self._engine.scorer.score(
                    tokens, shard.queries[index], shard.cache_salt
                )
            self._metrics.count_prefix(len(shard.prefix), scores.num_cached_tokens)
            return scores

        return await map_concurrently(score_context, range(len(costs)), len(costs))

    async def _verify(self, request: VerifyRequest) -> VerifyResponse:
        engine = self._engine
        try:
            logits = await fetch_logits(request.draft_logits)
            draft = check_draft(request, logits, engine.vocab_size, engine.scorer.max_tokens)
        except DraftError as error:
            raise InvalidRequestError(str(error)) from None
        cost = len(request.prompt_token_ids) + len(draft.tree)
        with self._queued_tokens.add(cost):
            async with self._budget.hold(cost, cost):
                return await self._checker.verify(request, draft)

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"model_id": self._info.id}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._engine.load
        return {
            "queued_tokens": self._queued_tokens.take(),
            "running_sequences": max(load.num_running, self._generations.take()),
            "cache_use": load.cache_use,
        }
