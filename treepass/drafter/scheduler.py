from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from treepass.scheduler.tree import TreeScheduler


class ReadingScheduler(TreeScheduler):
    """A drafter's. Beside scoring trees, it reads the texts of new sequences."""

    on_finish: Callable[[Request], None] | None = None
    """Called while the request still has its blocks."""
    has_sequences = False
    is_stuck = False
    """Whether a request waits, and the cache has no room for it."""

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
