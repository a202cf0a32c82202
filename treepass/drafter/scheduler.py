import pickle
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import Request

from treepass.scheduler.tree import TreeScheduler


class ReadingScheduler(TreeScheduler):
    """A drafter's. Beside scoring trees, it reads the texts of new sequences."""

    on_finish: Callable[[Request], None] | None = None
    """Called while the request still has its blocks."""
    has_sequences = False
    is_stuck = False
    """Whether a request waits, and the cache has no room for it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM has no other hook in the engine core. Its client can call any method of this class.
        EngineCoreProc.start_drafting = _start_drafting

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = super().schedule(throttle_prefills)
        self.is_stuck = bool(self.waiting) and not (self.running or step.num_scheduled_tokens)
        return step

    def _is_shared(self, streams: list[Request]) -> bool:
        return self.has_sequences

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self.on_finish:
            self.on_finish(request)
        return super()._free_request(request, *args, **kwargs)


class AsyncReadingScheduler(ReadingScheduler, AsyncScheduler):
    pass


def _start_drafting(core: EngineCoreProc, host: str, runs_ahead: bool) -> bytes:
    from treepass.drafter.host import LoopHost

    return pickle.dumps(LoopHost(core, host, runs_ahead).loop.address)
