"""Lets a router do without a deployment that is asleep or dead, where a call would only wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

_PATIENCE_S, _PERIOD_S = 2.0, 0.5


class LivenessProbe:
    def __init__(self, is_up: Callable[[], Coroutine[Any, Any, bool]]) -> None:
        self._is_up = is_up
        self._probe: asyncio.Task[bool] | None = None
        self._due = 0.0

    async def attempt(self, work: Awaitable[None]) -> bool:
        """False if the deployment did not answer, in which case `work` has been cancelled."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if not await self._check() and not task.done():
                    return False
                await asyncio.wait([task], timeout=_PERIOD_S)
            task.result()
            return True
        finally:
            task.cancel()

    async def _check(self) -> bool:
        """A late probe is left waiting. It wakes a replica, and fails later checks at once."""
        if self._probe is None or self._probe.done():
            # Ray cancels the calls made in a request's context when that request ends.
            self._probe = asyncio.create_task(self._is_up(), context=Context())
            self._due = time.monotonic() + _PATIENCE_S
        done, _ = await asyncio.wait([self._probe], timeout=max(0, self._due - time.monotonic()))
        return any(probe.result() for probe in done)
