from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from treepass.payload import find_payload


class TreeScheduler(Scheduler):
    """Keeps tree rows out of the prefix cache: their KV is not that of the same tokens as text."""

    def add_request(self, request: Request) -> None:
        if payload := find_payload(request.sampling_params):
            context_len = request.num_prompt_tokens - len(payload.tree)
            # A block without a hash is neither looked up nor stored.
            del request.block_hashes[context_len // self.hash_block_size :]
            request._block_hasher = None
        super().add_request(request)


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass
