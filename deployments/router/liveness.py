"""Lets a router do without a deployment that is asleep or dead, where a call would only wait."""

import asyncio
import time
from collections.abc import Awaitable
from contextvars import Context
from typing import TypeVar

from decision.prompt.formats import Questionnaire, Renderings
from decision.scoring.executor import JobProgress, Model
from deployments.router.pool import ModelPool
from tokentree.scorer import Scores
from tokentree.shard import Shard
from treeserve_client.wire.errors import UnavailableError

Reply = TypeVar("Reply")

_PATIENCE_S, _PERIOD_S = 2.0, 0.5


class Liveness:
    def __init__(self, pool: ModelPool, patience_s: float) -> None:
        self._pool, self._patience_s = pool, patience_s
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = 0.0

    async def while_up(self, call: Awaitable[Reply]) -> Reply:
        """Raises `UnavailableError` once no replica has answered for `patience_s`."""
        task = asyncio.ensure_future(call)
        try:
            while not task.done():
                if not await self._is_up() and not task.done():
                    raise UnavailableError("none is up")
                await asyncio.wait([task], timeout=_PERIOD_S)
            return task.result()
        finally:
            task.cancel()

    async def _is_up(self) -> bool:
        """A late probe is left waiting. It wakes a replica, and fails later checks at once."""
        now = time.monotonic()
        if self._probe is None or (self._probe.done() and now - self._probed_at >= _PERIOD_S):
            # Ray cancels the calls made in a request's context when that request ends.
            self._probe = asyncio.create_task(self._pool.is_up(), context=Context())
            self._probed_at = now
        timeout = max(0, self._probed_at + self._patience_s - now)
        done, _ = await asyncio.wait([self._probe], timeout=timeout)
        return any(probe.result() for probe in done)


class OptionalPool:
    """An `Executor` that raises `UnavailableError` instead of waiting for a replica to start."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool, self._liveness = pool, Liveness(pool, _PATIENCE_S)

    async def get_model(self) -> Model:
        return await self._liveness.while_up(self._pool.get_model())

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        return await self._liveness.while_up(self._pool.score(shard, number, job))

    async def render(
        self, questionnaire: Questionnaire, number: int, job: JobProgress
    ) -> Renderings:
        return await self._liveness.while_up(self._pool.render(questionnaire, number, job))
