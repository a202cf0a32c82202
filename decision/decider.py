import asyncio
from dataclasses import dataclass, field

from decision.compiler import Compiler
from decision.job import Job
from decision.limits import Limits
from decision.request import DecisionRequest
from decision.response import DecisionResponse
from tokentree import Scorer, Scores, Shard

# Enough to keep an engine's queue full.
_MAX_CONTEXTS_IN_FLIGHT = 256


@dataclass(frozen=True)
class Decider:
    """Answers requests with an engine in this process, and no cluster."""

    model_name: str
    scorer: Scorer
    compiler: Compiler
    limits: Limits = field(default_factory=Limits)

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        """Raises `DecisionError`."""
        job = await asyncio.to_thread(Job, request, self.compiler, self.limits)
        return await job.run(self.model_name, self._score_alone, 0, _MAX_CONTEXTS_IN_FLIGHT)

    async def _score_alone(self, shard: Shard, _number: int) -> list[Scores]:
        [context], [query] = shard.contexts, shard.queries
        return [await self.scorer.score(shard.prefix + context, query, shard.cache_salt)]
