from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from treepass.config.settings import SHARED_STEP_KEY, STEP_TIME_KEY, get_settings
from treepass.scheduler.caching import CachingScheduler
from treepass.scheduler.step_timer import StepTimer

# A prompt with fewer tokens left is about to end, and is not worth passing.
_LONG_TOKENS = 512
# Bounds the cache look-ups in one step.
_MAX_PASSING = 64


class TreeScheduler(CachingScheduler):
    """Keeps long work from stalling short work."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = get_settings(self.vllm_config)
        step_s = self._settings.get(STEP_TIME_KEY)
        self._timer = StepTimer(step_s) if step_s else None

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        config = self.scheduler_config
        if config.disable_chunked_mm_input and any(r.mm_features for r in self.requests.values()):
            # This model takes an image in one step, which a shortened one may never hold.
            return super().schedule(throttle_prefills)
        usual = self.max_num_scheduled_tokens, config.long_prefill_token_threshold
        streams = [r for r in self.running if r.max_tokens > 1 and not r.is_prefill_chunk]
        if self._timer:
            self._timer.stop()
            self._limit_prefill(streams, self._timer.max_tokens)
        if self._is_shared(streams):
            # Every stream waits for the whole step.
            self._limit_prefill(streams, self._settings[SHARED_STEP_KEY])
        self._share_step(self.max_num_scheduled_tokens - _count_decode_tokens(streams))
        step = super().schedule(throttle_prefills)
        self.max_num_scheduled_tokens, config.long_prefill_token_threshold = usual
        if self._timer:
            num_placeholders = sum(map(len, step.scheduled_spec_decode_tokens.values()))
            self._timer.start(step.total_num_scheduled_tokens - num_placeholders)
        return step

    def _is_shared(self, streams: list[Request]) -> bool:
        return bool(streams) and any(r.max_tokens == 1 for r in self.requests.values())

    def _limit_prefill(self, streams: list[Request], num_tokens: int) -> None:
        step_tokens = _count_decode_tokens(streams) + num_tokens
        self.max_num_scheduled_tokens = min(self.max_num_scheduled_tokens, step_tokens)

    def _share_step(self, room: int) -> None:
        """vLLM would give a long prompt every step until it ends. Short ones get up to half."""
        left = [r.num_tokens - r.num_computed_tokens for r in self.running if r.is_prefill_chunk]
        if not left or max(left) <= min(room, _LONG_TOKENS):
            return
        # vLLM's one threshold cuts every prompt, so the passing ones get no more than that.
        num_passing_tokens = self._let_short_prompts_pass(left, room // 2 // len(left))
        if num_passing_tokens or len(left) > 1:
            config = self.scheduler_config
            threshold = max(1, (room - num_passing_tokens) // len(left))
            config.long_prefill_token_threshold = min(
                threshold, config.long_prefill_token_threshold or threshold
            )

    def _let_short_prompts_pass(self, left: list[int], room: int) -> int:
        """Moves them to the head of the queue, and gives the tokens that they will take."""
        newest = [r for r in self.waiting if r.status == RequestStatus.WAITING][-_MAX_PASSING:]
        if not newest or len(self.running) >= self.max_num_running_reqs:
            return 0
        count_cached = self.kv_cache_manager.get_num_cached_tokens
        costs = {request: request.num_tokens - count_cached(request) for request in newest}
        passing: list[Request] = []
        num_tokens = 0
        for request in sorted(newest, key=costs.__getitem__):
            # One at a time may take several steps, if it is far shorter than the running one.
            is_far_shorter = len(left) == 1 and not passing and 2 * costs[request] < left[0]
            if num_tokens + costs[request] <= room or is_far_shorter:
                passing.append(request)
                num_tokens += costs[request]
        self.waiting.remove_requests(passing)
        for request in reversed(passing):
            self.waiting.prepend_request(request)
        return min(num_tokens, room)


def _count_decode_tokens(streams: list[Request]) -> int:
    return sum(1 + len(stream.spec_token_ids) for stream in streams)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass
