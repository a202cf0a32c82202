import asyncio
from dataclasses import dataclass, field

from decision.job import Job
from decision.limits import Limits
from decision.request import DecisionRequest
from decision.response import DecisionResponse
from decision.scoring.model import Model
from tokentree import Scorer, Scores, Shard

# Enough to keep an engine's queue full.
_MAX_CONTEXTS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Decider:
    """Answers requests with an engine in this process, and no cluster."""

    model: Model
    scorer: Scorer
    limits: Limits = field(default_factory=Limits)

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        """Raises `DecisionError`."""
        job = await asyncio.to_thread(Job, request, self.model, self.limits)
        if request.is_cascade:
            job.do_without_draft("none is configured")
        return await self.run(job)

    async def run(self, job: Job) -> DecisionResponse:
        return await job.run(self._score_alone, 0, _MAX_CONTEXTS_IN_FLIGHT)

    async def _score_alone(self, shard: Shard, _number: int) -> list[Scores]:
        [context], [query] = shard.contexts, shard.queries
        return [await self.scorer.score(shard.prefix + context, query, shard.cache_salt)]
