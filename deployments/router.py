import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray.serve.handle import DeploymentHandle

from decision import DecisionError, DecisionRequest, DecisionResponse, InvalidRequestError
from decision.errors import DeadlineError
from decision.job import Job
from decision.response import Result
from deployments.admission import Ticket, TokenQueue
from deployments.config import AppConfig
from deployments.messages import Parcel
from deployments.metrics import RouterMetrics, count
from deployments.placement import SHARDS_PER_BUDGET
from deployments.pool import ModelChangedError, TargetPool
from deployments.replica import prepare_process
from tokentree import Scores, Shard

_CHARACTERS_PER_TOKEN = 4


class Router:
    """Turns requests into shards and scores into answers. It imports neither PyTorch nor vLLM."""

    def __init__(self, config: AppConfig, target: DeploymentHandle[Any]) -> None:
        prepare_process()
        self._config, self._target = config, target
        self._metrics = metrics = RouterMetrics()
        self._pool = TargetPool(target, metrics.retries.inc)
        self._queue = TokenQueue(config.router.max_queued_tokens, metrics.queued_tokens.set)
        # A budget at work and one waiting, on each replica. The rest stay here, for whichever
        # replica is free first.
        self._max_shards_in_flight = 2 * SHARDS_PER_BUDGET * config.target.max_replicas
        self._sampled_at = time.monotonic(), time.process_time()

    async def decide(self, request: DecisionRequest | Mapping[str, Any]) -> DecisionResponse:
        """Raises `DecisionError`."""
        started = time.perf_counter()
        try:
            if not isinstance(request, DecisionRequest):
                request = DecisionRequest.from_data(request)
            response = await self._decide_in_time(request)
        except DecisionError as error:
            self._metrics.requests.inc(tags={"code": str(error.code)})
            raise
        except asyncio.CancelledError:
            self._metrics.requests.inc(tags={"code": "499"})  # the caller left
            raise
        self._metrics.requests.inc(tags={"code": "200"})
        self._metrics.latency.observe(time.perf_counter() - started)
        count(self._metrics.decisions, sum(isinstance(r, Result) for r in response.results))
        return response

    async def _decide_in_time(self, request: DecisionRequest) -> DecisionResponse:
        timeout_ms = request.timeout_ms or self._config.timeout_ms
        # A full queue refuses a request before it has cost any tokenising.
        with self._queue.enter(sum(map(len, request.contexts)) // _CHARACTERS_PER_TOKEN) as ticket:
            try:
                async with asyncio.timeout(timeout_ms / 1000):
                    while True:
                        with suppress(ModelChangedError):
                            return await self._run(request, ticket)
            except TimeoutError:
                raise DeadlineError(f"no answer within {timeout_ms:,} ms (timeout_ms)") from None

    async def _run(self, request: DecisionRequest, ticket: Ticket) -> DecisionResponse:
        model = await self._pool.get_model()
        job = await asyncio.to_thread(Job, request, model.compiler, self._config.limits)
        if job.num_tokens > (limit := self._config.router.max_queued_tokens):
            raise InvalidRequestError(
                f"the request would score {job.num_tokens:,} tokens; the queue holds {limit:,}"
                " (max_queued_tokens). Send fewer contexts."
            )
        ticket.resize(job.num_tokens)

        async def score(shard: Shard, number: int) -> list[Scores]:
            cost = sum(shard.costs)
            backlog = max(cost, ticket.num_tokens // self._max_shards_in_flight)
            parcel = Parcel(shard, number, model.info.id, job.num_tokens, backlog)
            scores = await self._pool.score(parcel)
            ticket.resize(max(0, ticket.num_tokens - cost))
            return scores

        shard_tokens = model.info.budget_tokens // SHARDS_PER_BUDGET
        return await job.run(model.info.name, score, shard_tokens, self._max_shards_in_flight)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        wall, cpu = self._sampled_at
        self._sampled_at = time.monotonic(), time.process_time()
        return {"cpu_use": (self._sampled_at[1] - cpu) / (self._sampled_at[0] - wall)}
