import asyncio
import heapq
import itertools
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

# While both kinds wait, small jobs get this many tokens for each that bulk jobs get.
_SMALL_SHARE = 3
# Bulk jobs leave the rest free, so that a small one joins the very next step.
_BULK_FILL = 7 / 8
# One runs, one is queued behind it, and the last one's results are on their way.
_CONTEXTS_IN_FLIGHT = 3


class _Waiter(NamedTuple):
    due: int
    arrival: int
    cost: int
    admitted: asyncio.Future[None]


class Budget:
    """Bounds the tokens inside an engine, and orders the contexts that wait to get in.

    Jobs that fit the budget are small, and go before bulk jobs, smallest first. Waiting ages a
    context, by a clock that counts admitted tokens, so that none starves.

    With `step_s`, bulk jobs get in only about as much as the engine does in two such steps.
    Unless it `is_strict`, it holds a few long contexts at once, as fewer would leave a GPU idle.
    """

    def __init__(
        self, max_tokens: int, step_s: float | None = None, is_strict: bool = True
    ) -> None:
        self.max_tokens, self._step_s = max_tokens, step_s
        share = 1 if is_strict else _BULK_FILL / _CONTEXTS_IN_FLIGHT
        self._max_charge = int(share * max_tokens)
        self._timely_tokens = 0.0 if step_s else math.inf
        self._num_done = 0
        self.num_held = 0
        self._has_oversize = False
        self._small: list[_Waiter] = []  # a heap, as is the next
        self._bulk: list[_Waiter] = []
        self._clock = 0
        self._bulk_waits_since = 0
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def hold(self, cost: int, job_tokens: int) -> AsyncIterator[bool]:
        """Gives whether the work is bulk, which others may also pass inside the engine.

        A cost above the whole budget takes the place of all bulk jobs, and of no small one.
        """
        admitted = asyncio.get_running_loop().create_future()
        due = self._clock + min(job_tokens, self.max_tokens)
        lane = self._small if max(cost, job_tokens) <= self.max_tokens else self._bulk
        heapq.heappush(lane, _Waiter(due, next(self._arrivals), cost, admitted))
        self._admit()
        try:
            await admitted
            started, num_done = time.monotonic(), self._num_done
            yield lane is self._bulk
            self._num_done += cost
            if self._step_s:
                tokens_per_s = (self._num_done - num_done) / (time.monotonic() - started)
                self._timely_tokens = 2 * self._step_s * tokens_per_s
        finally:
            if not admitted.cancelled():
                self._release(cost)
            self._admit()

    def _admit(self) -> None:
        while lane := self._next_lane():
            _, _, cost, admitted = lane[0]
            if not admitted.cancelled():
                bulk_limit = min(self.max_tokens * _BULK_FILL, self._timely_tokens)
                limit = bulk_limit if lane is self._bulk else self.max_tokens
                if self.num_held and self.num_held + self._charge(cost) > limit:
                    return
                self._take(cost)
                self._clock += cost
                admitted.set_result(None)
                if lane is self._bulk or not self._bulk:
                    self._bulk_waits_since = self._clock
            heapq.heappop(lane)

    def _charge(self, cost: int) -> int:
        return cost if cost > self.max_tokens else min(cost, self._max_charge)

    def _take(self, cost: int) -> None:
        if cost > self.max_tokens:
            self._has_oversize = True
        else:
            self.num_held += self._charge(cost)

    def _release(self, cost: int) -> None:
        if cost > self.max_tokens:
            self._has_oversize = False
        else:
            self.num_held -= self._charge(cost)

    def _next_lane(self) -> list[_Waiter]:
        if self._has_oversize:
            return self._small
        if self._bulk and self._clock - self._bulk_waits_since >= _SMALL_SHARE * self._bulk[0].cost:
            return self._bulk
        return self._small or self._bulk
