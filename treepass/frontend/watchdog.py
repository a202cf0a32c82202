"""Kills an engine that has stopped making progress, so that its work fails and can move."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tokentree.log import logger

# A deadlocked engine's background threads use less than this share of a core.
_MIN_CPU_SHARE = 0.02


@dataclass(frozen=True)
class StallLimits:
    """How many checks in a row an engine may fail to answer. None is no limit."""

    stopped: int = 5
    """While one of its processes is suspended."""
    idle: int | None = 10
    """While its processes use no CPU time."""
    busy: int | None = None
    """Whatever they do."""
    period_s: float = 1.0
    """Checks are counted, and not seconds, so that a pause of this process blames no engine."""


CPU_LIMITS = StallLimits()
# The host may sleep through a GPU's honest step, and spin through its deadlock.
GPU_LIMITS = StallLimits(idle=60, busy=600)


@dataclass(frozen=True)
class Watchdog:
    ping: Callable[[], Awaitable[object]]
    """The engine answers it between two steps."""
    processes: Sequence[psutil.Process]
    limits: StallLimits

    async def run(self) -> None:
        """Until the engine is dead."""
        while True:
            await asyncio.sleep(self.limits.period_s)
            answer = asyncio.ensure_future(self.ping())
            try:
                if cause := await self._wait_for(answer):
                    logger.error("Killing the engine, which makes no progress: %s.", cause)
                    self._kill()
                if cause or answer.exception():
                    return
            finally:
                answer.cancel()

    async def _wait_for(self, answer: asyncio.Future[object]) -> str | None:
        """Gives the reason to give up, if there is one before the answer."""
        limits, cpu_s = self.limits, None
        num_late = num_idle = num_stopped = 0
        while not (await asyncio.wait([answer], timeout=limits.period_s))[0]:
            last_cpu_s, (cpu_s, is_stopped) = cpu_s, self._sample()
            # A child that has ended takes its time out of the sum, and is progress too.
            is_idle = (
                last_cpu_s is not None
                and abs(cpu_s - last_cpu_s) < _MIN_CPU_SHARE * limits.period_s
            )
            num_late += 1
            num_idle = num_idle + 1 if is_idle else 0
            num_stopped = num_stopped + 1 if is_stopped else 0
            if num_stopped == limits.stopped:
                return "one of its processes is suspended"
            if num_idle == limits.idle:
                return "it neither finishes a step nor computes"
            if num_late == limits.busy:
                return f"one step has taken {num_late * limits.period_s:g} s"
        return None

    def _sample(self) -> tuple[float, bool]:
        """The CPU time used so far, and whether any process is suspended."""
        cpu_s, is_stopped = 0.0, False
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                cpu_s += times.user + times.system
                is_stopped |= process.status() == psutil.STATUS_STOPPED
        return cpu_s, is_stopped

    def _kill(self) -> None:
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _list_processes(self) -> set[psutil.Process]:
        """With their children, such as a compiler."""
        found = set(self.processes)
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                found.update(process.children(recursive=True))
        return found
