"""Runs a router's decisions on the replicas of one model, or of two in a cascade."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from decision import DecisionRequest, DecisionResponse, InvalidRequestError
from decision.cascade import ask_draft_first
from decision.errors import UnavailableError
from decision.job import Job
from deployments.config import AppConfig
from deployments.messages import ModelInfo, ShardWork
from deployments.router.admission import Ticket
from deployments.router.liveness import LivenessProbe
from deployments.router.placement import SHARDS_PER_BUDGET
from deployments.router.pool import ModelChangedError, ModelPool
from tokentree import Scores, Shard


class Dispatcher:
    def __init__(self, config: AppConfig, target: ModelPool, draft: ModelPool | None) -> None:
        self._config, self._target, self._draft = config, target, draft
        self._watch = LivenessProbe(draft.is_up) if draft else None

    async def decide(self, request: DecisionRequest, ticket: Ticket) -> DecisionResponse:
        while True:
            with suppress(ModelChangedError):
                return await self._decide(request, ticket)

    async def _decide(self, request: DecisionRequest, ticket: Ticket) -> DecisionResponse:
        model = await self._target.get_model()
        job = await asyncio.to_thread(Job, request, model, self._config.limits)
        if (num_tokens := job.num_tokens) > (limit := self._config.router.max_queued_tokens):
            raise InvalidRequestError(
                f"the request would score {num_tokens:,} tokens; the queue holds {limit:,}"
                " (max_queued_tokens). Send fewer contexts."
            )
        ticket.resize(num_tokens)
        if request.is_cascade:
            if not self._watch:
                job.do_without_draft("none is configured")
            elif not await self._watch.attempt(self._ask_draft(job)):
                job.do_without_draft("none is up")
        return await _run(
            job, self._target, model.info, self._config.target.max_replicas, ticket.resize
        )

    async def _ask_draft(self, job: Job) -> None:
        pool, config = self._draft, self._config.draft
        assert pool
        assert config
        try:
            model = await pool.get_model()
        except UnavailableError as error:
            job.do_without_draft(error.message)
        else:
            await ask_draft_first(
                job, model, lambda own: _run(own, pool, model.info, config.max_replicas)
            )


async def _run(
    job: Job,
    pool: ModelPool,
    info: ModelInfo,
    max_replicas: int,
    on_progress: Callable[[int], None] = lambda _: None,
) -> DecisionResponse:
    """`on_progress` takes the number of tokens left."""
    # A budget at work and one waiting, on each replica. The rest stay here, for whichever replica
    # is free first.
    max_in_flight = 2 * SHARDS_PER_BUDGET * max_replicas
    num_left = num_tokens = job.num_tokens

    async def score(shard: Shard, number: int) -> list[Scores]:
        nonlocal num_left
        cost = sum(shard.costs)
        backlog = max(cost, num_left // max_in_flight)
        scores = await pool.score(
            ShardWork(shard, num_tokens, backlog, number=number, model_id=info.id)
        )
        num_left = max(0, num_left - cost)
        on_progress(num_left)
        return scores

    return await job.run(score, info.budget_tokens // SHARDS_PER_BUDGET, max_in_flight)
