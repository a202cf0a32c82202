import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple


class _Waiter(NamedTuple):
    cost: int
    job_tokens: int
    admitted: asyncio.Future[None]


class Budget:
    """Bounds the tokens inside an engine, and orders the work that waits to get in.

    Each job queues with its next context. Smaller jobs go first, but time is counted in admitted
    tokens, and no job lets more than one budget's worth of later arrivals pass. So none starves.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.num_held = 0
        self._clock = 0
        self._waiters: dict[str, deque[_Waiter]] = {}
        self._turns: list[tuple[int, int, str]] = []  # a heap of (due, arrival, job)
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def hold(self, cost: int, job_id: str, job_tokens: int) -> AsyncIterator[None]:
        """A cost above the whole budget is let in alone."""
        waiter = _Waiter(cost, job_tokens, asyncio.get_running_loop().create_future())
        self._waiters.setdefault(job_id, deque()).append(waiter)
        if len(self._waiters[job_id]) == 1:
            self._queue(job_id)
        self._admit()
        try:
            await waiter.admitted
            yield
        finally:
            if not waiter.admitted.cancelled():
                self.num_held -= cost
            self._admit()

    def _queue(self, job_id: str) -> None:
        due = self._clock + min(self._waiters[job_id][0].job_tokens, self.max_tokens)
        heapq.heappush(self._turns, (due, next(self._arrivals), job_id))

    def _admit(self) -> None:
        while self._turns:
            job_id = self._turns[0][-1]
            waiters = self._waiters[job_id]
            cost, _, admitted = waiters[0]
            if not admitted.cancelled():
                if self.num_held and self.num_held + cost > self.max_tokens:
                    return
                self.num_held += cost
                self._clock += cost
                admitted.set_result(None)
            heapq.heappop(self._turns)
            waiters.popleft()
            if waiters:
                self._queue(job_id)
            else:
                del self._waiters[job_id]
