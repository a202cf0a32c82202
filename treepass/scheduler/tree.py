from collections.abc import Iterable
from itertools import accumulate, takewhile
from typing import Any

from more_itertools import partition
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from treepass.config.settings import SHARED_STEP_KEY, STEP_TIME_KEY, get_settings
from treepass.messages.payload import find_prefix_len, is_bulk, is_decision
from treepass.scheduler.caching import CachingScheduler
from treepass.scheduler.step_timer import StepTimer

# A prompt with fewer tokens left is about to end, and is not worth passing.
_LONG_TOKENS = 512
# Bounds the cache look-ups in one step.
_MAX_PASSING = 64
# The three of `_size_step`, and one to spare.
_STEPS_IN_FLIGHT = 4


class TreeScheduler(CachingScheduler):
    """Keeps long work from stalling short work."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = get_settings(self.vllm_config)
        step_s = self._settings.get(STEP_TIME_KEY)
        self._timer = StepTimer(step_s) if step_s else None
        self._has_passed = False

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        config = self.scheduler_config
        if config.disable_chunked_mm_input and any(r.mm_features for r in self.requests.values()):
            # This model takes an image in one step, which a shortened one may never hold.
            return super().schedule(throttle_prefills)
        usual = self.max_num_scheduled_tokens, config.long_prefill_token_threshold
        streams = [r for r in self.running if r.max_tokens > 1 and not r.is_prefill_chunk]
        # Every stream waits for the whole step.
        if timer := self._timer:
            timer.stop()
            self._limit_prefill(streams, timer.half_step_tokens if streams else timer.max_tokens)
        if self._is_shared(streams):
            self._limit_prefill(streams, self._settings[SHARED_STEP_KEY])
        self._pace_decisions(streams)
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

    def _pace_decisions(self, streams: list[Request]) -> None:
        """Gives others a short step of their own ahead of bulk work, but never two in a row."""
        passing = [] if self._has_passed else self._let_others_pass_bulk()
        self._has_passed = bool(passing)
        if passing:
            num_tokens = _count_unfinished(self.running) + sum(map(self._count_uncached, passing))
            self._limit_prefill(streams, num_tokens)
        if not self._timer and (costs := _estimate_decisions(self.requests.values())):
            self._limit_prefill(streams, self._size_step(costs))

    def _let_others_pass_bulk(self) -> list[Request]:
        bulk, others = map(list, partition(lambda r: not is_bulk(r.sampling_params), self.waiting))
        passing = others[:_MAX_PASSING] if bulk else []
        self._move_to_head(passing)
        return passing

    def _size_step(self, costs: list[int]) -> int:
        """One step runs, one is queued behind it, and the last one's results are on their way.

        A step that took all the decisions would leave the device idle until more had come.
        """
        unit = -(-self.scheduler_config.max_num_batched_tokens // _STEPS_IN_FLIGHT)
        num_units = max(1, sum(costs) // _STEPS_IN_FLIGHT // unit, -(-max(costs) // unit))
        size = min(num_units * unit, self.max_num_scheduled_tokens)
        if not self.has_mamba_layers or len(costs) == 1 or _count_unfinished(self.running):
            return size
        # Recurrent layers have a quicker way with a step of whole requests.
        ends = accumulate(map(self._count_uncached, self.waiting))
        return max(takewhile(lambda end: end <= size, ends), default=size)

    def _count_uncached(self, request: Request) -> int:
        return request.num_tokens - self.kv_cache_manager.get_num_cached_tokens(request)

    def _move_to_head(self, requests: list[Request]) -> None:
        if requests:
            self.waiting.remove_requests(requests)
        for request in reversed(requests):
            self.waiting.prepend_request(request)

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
        costs = {request: self._count_uncached(request) for request in newest}
        passing: list[Request] = []
        num_tokens = 0
        for request in sorted(newest, key=costs.__getitem__):
            # One at a time may take several steps, if it is far shorter than the running one.
            is_far_shorter = len(left) == 1 and not passing and 2 * costs[request] < left[0]
            if num_tokens + costs[request] <= room or is_far_shorter:
                passing.append(request)
                num_tokens += costs[request]
        self._move_to_head(passing)
        return min(num_tokens, room)


def _estimate_decisions(requests: Iterable[Request]) -> list[int]:
    """The tokens of each, as if its prefix were cached."""
    decisions = (request for request in requests if is_decision(request.sampling_params))
    return [own.num_tokens - find_prefix_len(own.sampling_params) for own in decisions]


def _count_unfinished(running: list[Request]) -> int:
    return sum(r.num_tokens - r.num_computed_tokens for r in running if r.is_prefill_chunk)


def _count_decode_tokens(streams: list[Request]) -> int:
    return sum(1 + len(stream.spec_token_ids) for stream in streams)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass
