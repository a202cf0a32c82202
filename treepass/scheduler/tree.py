import secrets
from typing import cast

from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from treepass.payload import find_branch_start, find_payload

SHARED_STEP_KEY = "treeserve_shared_step_tokens"


class TreeScheduler(Scheduler):
    """Keeps tree rows out of the prefix cache, and decisions from stalling generation."""

    def add_request(self, request: Request) -> None:
        if payload := find_payload(request.sampling_params):
            context_len = request.num_prompt_tokens - len(payload.tree)
            # Their KV is not that of the same tokens as text, and a block without a hash is
            # neither looked up nor stored.
            del request.block_hashes[context_len // self.hash_block_size :]
            request._block_hasher = None
        elif start := find_branch_start(request.sampling_params):
            # A branch that matched a sibling's new recurrent state would wait a step for it, and
            # the whole queue behind it too.
            hashes, first = request.block_hashes, start // self.hash_block_size
            hashes[first:] = [BlockHash(secrets.token_bytes(32)) for _ in hashes[first:]]
        super().add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        streams = [r for r in self.running if r.max_tokens > 1 and not r.is_prefill_chunk]
        if not (streams and any(r.max_tokens == 1 for r in self.requests.values())):
            return super().schedule(throttle_prefills)
        # Every stream waits for the whole step, so the step is kept short.
        settings = cast(dict[str, int], self.vllm_config.additional_config)
        usual = self.max_num_scheduled_tokens
        num_stream_tokens = sum(1 + len(stream.spec_token_ids) for stream in streams)
        self.max_num_scheduled_tokens = min(usual, num_stream_tokens + settings[SHARED_STEP_KEY])
        step = super().schedule(throttle_prefills)
        self.max_num_scheduled_tokens = usual
        return step


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass
