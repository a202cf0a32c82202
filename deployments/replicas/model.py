import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ray import serve

from decision.prompt.formats import Renderings
from deployments.cluster.autoscaling import Peak
from deployments.cluster.packing import ShardUnpacker
from deployments.cluster.process import prepare_process
from deployments.cluster.resources import Reservation
from deployments.messages import ModelInfo, Refusal, RenderWork, ShardWork
from deployments.metrics import EngineMetrics
from deployments.replicas.budget import Budget
from tokentree.log import logger
from tokentree.scorer import Reasoner, Scores
from tokentree.shard import Shard
from tokentree.tasks import map_concurrently
from treepass import check_vllm_version
from treepass.frontend.head_start import start_importing
from treeserve_client.wire.errors import DecisionError, InvalidRequestError

Reply = TypeVar("Reply")

# A window that was fitted to the cache differs by card, so its settings stand for it.
_WINDOW_ARGS = ("max_model_len", "kv_cache_memory_bytes", "gpu_memory_utilization")
_SCORE_ARGS = ("dtype", "hf_overrides", "kv_cache_dtype", "load_format", "model_impl")


class ModelReplica:
    """A replica that scores shards, knows no schemas, and lives and dies with its engine.

    Subclasses import vLLM in their constructors, as routers and the app builder import their files.
    """

    _reasoner: Reasoner | None = None

    def __init__(self, own: Reservation) -> None:
        prepare_process()
        check_vllm_version()
        # On CPUs, the two imports would only share the replica's cores.
        if own.gpus_per_rank and own.engine_args["distributed_executor_backend"] == "uni":
            start_importing()
        self._replica_id = serve.get_replica_context().replica_id.unique_id
        self._engine_metrics = EngineMetrics()
        self._queued_tokens = Peak()
        self._unpacker = ShardUnpacker()

    async def _start_engine(
        self, own: Reservation, name: str, budget_tokens: int | None = None, **options: Any
    ) -> None:
        """`options` go to `Engine.start`."""
        from treepass.frontend.engine import Engine

        self._engine = engine = await Engine.start(own.config.model, own.engine_args, **options)
        is_strict = bool(budget_tokens or engine.step_s)
        self._budget = Budget(budget_tokens or engine.step_tokens, engine.step_s, is_strict)
        weights, tokenizer_spec = engine.weights, engine.tokenizer_spec
        settings = [own.engine_args.get(key) for key in (*_WINDOW_ARGS, *_SCORE_ARGS)]
        identity = [name, weights, replace(tokenizer_spec, max_tokens=0), settings, engine.dtype]
        identity += [*sorted(engine.adapters.items()), engine.state_shape]
        model_id = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._info = ModelInfo(
            model_id,
            name,
            weights,
            tokenizer_spec,
            self._budget.max_tokens,
            engine.adapters,
            engine.state_shape,
            engine.format,
        )

    async def describe(self) -> ModelInfo:
        return self._info

    async def is_up(self) -> bool:
        return not self._engine.is_dead

    async def score(self, work: ShardWork) -> list[Scores] | Refusal | DecisionError:
        if work.model_id != self._info.id and not self._engine.is_dead:
            return Refusal("other_model", self._replica_id)
        if (shard := self._unpacker.unpack(work.shard)) is None:
            return Refusal("missing_parts", self._replica_id)
        with self._queued_tokens.add(work.backlog_tokens):
            return await self._guard(lambda: self._score(shard, work.job_tokens))

    async def render(self, work: RenderWork) -> Renderings | Refusal | DecisionError:
        if work.model_id != self._info.id and not self._engine.is_dead:
            return Refusal("other_model", self._replica_id)
        return await self._guard(lambda: self._engine.writer.render(work.questionnaire))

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

    async def _score(self, shard: Shard, job_tokens: int) -> list[Scores]:
        costs = shard.costs
        if (longest := shard.max_path_tokens) > (window := self._engine.scorer.max_tokens):
            raise InvalidRequestError(
                f"a prompt and its answer have {longest:,} tokens, but one replica's cache holds"
                f" {window:,}. Set max_model_len to give all replicas one window"
            )

        async def score_context(index: int) -> Scores:
            take_turn = partial(self._budget.hold, costs[index], job_tokens)
            scores = await shard.score_context(
                index, self._engine.scorer, self._reasoner, take_turn
            )
            self._engine_metrics.count_prefix(len(shard.prefix), scores.num_cached_tokens)
            return scores

        return await map_concurrently(score_context, range(len(costs)), len(costs))

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"model_id": self._info.id}

    async def check_health(self) -> None:
        if self._engine.is_dead:
            raise RuntimeError("the engine process has died")
        # Serve calls this every few seconds, which is as often as gauges need it.
        self._engine_metrics.running_sequences.set(self._engine.load.num_running)
        self._engine_metrics.cache_use.set(self._engine.load.cache_use)

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()
