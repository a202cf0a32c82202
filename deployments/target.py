import hashlib
import logging
from typing import Any

from ray import serve

from decision.dialect import Dialect
from deployments.budget import Budget
from deployments.config import TargetConfig
from deployments.messages import ModelInfo, Parcel, Refusal
from deployments.metrics import TargetMetrics
from deployments.replica import prepare_process
from tokentree import Scores
from tokentree.tasks import map_concurrently
from treepass import check_vllm_version

logger = logging.getLogger("treeserve")

_SCORE_MOVING_ARGS = ("revision", "dtype", "quantization")


class Target:
    """One replica of the model. It scores tokens, and knows nothing of schemas."""

    async def __init__(self, config: TargetConfig, engine_args: dict[str, Any]) -> None:  # type: ignore[misc]
        prepare_process()
        check_vllm_version()
        # Imported here, as the router and the app builder import this file and need no engine.
        from treepass.engine import Engine

        self._engine = engine = await Engine.start(config.model, engine_args, config.scorer)
        self._budget = Budget(config.budget_tokens or max(1, engine.step_tokens // 2))
        dialect = Dialect.of(engine.tokenizer, engine.scorer.max_tokens)
        identity = [config.model, config.name, dialect, *map(engine_args.get, _SCORE_MOVING_ARGS)]
        model_id = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._info = ModelInfo(model_id, config.served_name, dialect, self._budget.max_tokens)
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        self._queued_tokens = self._peak_queued_tokens = 0
        self._metrics = TargetMetrics()

    async def describe(self) -> ModelInfo:
        return self._info

    async def score(self, parcel: Parcel) -> list[Scores] | Refusal:
        if self._engine.is_dead:
            return Refusal("engine_was_dead", self._replica_id)
        if parcel.model_id != self._info.id:
            return Refusal("other_model", self._replica_id)
        self._queued_tokens += parcel.backlog_tokens
        self._peak_queued_tokens = max(self._peak_queued_tokens, self._queued_tokens)
        try:
            return await self._score(parcel)
        except Exception:
            logger.exception("A shard failed.")
            return Refusal("engine_died" if self._engine.is_dead else "failed", self._replica_id)
        finally:
            self._queued_tokens -= parcel.backlog_tokens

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

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"model_id": self._info.id}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # The peak, so that short requests between two samples keep the last replica awake.
        queued_tokens, self._peak_queued_tokens = self._peak_queued_tokens, self._queued_tokens
        load = self._engine.load
        return {
            "queued_tokens": queued_tokens,
            "running_sequences": load.num_running,
            "cache_use": load.cache_use,
        }

    async def check_health(self) -> None:
        if self._engine.is_dead:
            raise RuntimeError("the engine process has died")
        # Serve calls this every few seconds, which is as often as gauges need it.
        self._metrics.running_sequences.set(self._engine.load.num_running)
        self._metrics.cache_use.set(self._engine.load.cache_use)

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()
