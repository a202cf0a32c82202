from typing import cast

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from treepass.scheduler.caching import CachingScheduler

SHARED_STEP_KEY = "treeserve_shared_step_tokens"
# A prompt with fewer tokens left is about to end, and is not worth passing.
_LONG_TOKENS = 512
# Bounds the cache look-ups in one step.
_MAX_PASSING = 64


class TreeScheduler(CachingScheduler):
    """Keeps long work from stalling short work."""

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        config = self.scheduler_config
        usual = self.max_num_scheduled_tokens, config.long_prefill_token_threshold
        streams = [r for r in self.running if r.max_tokens > 1 and not r.is_prefill_chunk]
        self._keep_step_short(streams)
        self._let_short_prompts_pass(streams)
        step = super().schedule(throttle_prefills)
        self.max_num_scheduled_tokens, config.long_prefill_token_threshold = usual
        return step

    def _keep_step_short(self, streams: list[Request]) -> None:
        """Every stream waits for the whole step."""
        if streams and any(r.max_tokens == 1 for r in self.requests.values()):
            settings = cast(dict[str, int], self.vllm_config.additional_config)
            step_tokens = _count_decode_tokens(streams) + settings[SHARED_STEP_KEY]
            self.max_num_scheduled_tokens = min(self.max_num_scheduled_tokens, step_tokens)

    def _let_short_prompts_pass(self, streams: list[Request]) -> None:
        """vLLM would give a long prompt every step until it ends. Short ones get up to half."""
        chunks = [request for request in self.running if request.is_prefill_chunk]
        if not (chunks and self.waiting and len(self.running) < self.max_num_running_reqs):
            return
        room = self.max_num_scheduled_tokens - _count_decode_tokens(streams)
        if all(r.num_tokens - r.num_computed_tokens <= min(room, _LONG_TOKENS) for r in chunks):
            return

        count_cached = self.kv_cache_manager.get_num_cached_tokens
        newest = [r for r in self.waiting if r.status == RequestStatus.WAITING][-_MAX_PASSING:]
        costs = {request: request.num_tokens - count_cached(request) for request in newest}
        passing, num_tokens = [], 0
        for request in sorted(newest, key=costs.__getitem__):
            # vLLM's one threshold cuts every prompt, and a passing one must stay under it.
            if num_tokens + costs[request] <= room // 2 // len(chunks):
                passing.append(request)
                num_tokens += costs[request]
        if not passing:
            return
        self.waiting.remove_requests(passing)
        for request in reversed(passing):
            self.waiting.prepend_request(request)
        config, threshold = self.scheduler_config, (room - num_tokens) // len(chunks)
        config.long_prefill_token_threshold = min(
            threshold, config.long_prefill_token_threshold or threshold
        )


def _count_decode_tokens(streams: list[Request]) -> int:
    return sum(1 + len(stream.spec_token_ids) for stream in streams)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass
