"""What a tree request may leave in the prefix cache, and what it must not lose meanwhile."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.engine import core
from vllm.v1.request import Request

from treepass.messages.payload import (
    find_branch_start,
    find_num_layers,
    find_payload,
    find_prefix_len,
)
from treepass.patches import check_patches, patch, wrap
from treepass.scheduler.hashing import make_hasher


@dataclass
class _Context:
    length: int
    hashes: list[BlockHash]
    checkpoint: int = 0
    """Where this request keeps a state for others to resume from. With 0, it keeps none."""


class CachingScheduler(Scheduler):
    """Keeps tree rows out of the prefix cache.

    Windowed and recurrent layers can resume only from a checkpoint. vLLM would put that at the
    prompt's end, inside the tree. Here it goes to the end of the prefix, or else of the context.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_patches("core")
        super().__init__(*args, **kwargs)
        # The engine core makes its hasher just after its scheduler.
        patch(core, "get_request_block_hasher", make_hasher)
        self._contexts = WeakKeyDictionary[Request, _Context]()
        cache = self.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        self._sparse_managers = [m for m in managers if not isinstance(m, FullAttentionManager)]
        if self._sparse_managers:
            for name in ("allocate_slots", "cache_blocks"):
                wrap(cache, name, self._end_at_checkpoint)
        for manager in self._sparse_managers:
            patch(manager, "remove_skipped_blocks", partial(self._free_passed_blocks, manager))

    def add_request(self, request: Request) -> None:
        if payload := find_payload(request.sampling_params):
            context_len = request.num_prompt_tokens - len(payload.tree)
            # Their KV is not that of the same tokens as text, and a block without a hash is
            # neither looked up nor stored.
            del request.block_hashes[context_len // self.hash_block_size :]
            request._block_hasher = None
            if num_layers := find_num_layers(request.sampling_params):
                # Its blocks may lack the later layers, so only its own kind may find them.
                request.block_hashes[:] = [_mark(own, num_layers) for own in request.block_hashes]
            if self._sparse_managers:
                self._contexts[request] = _Context(context_len, request.block_hashes)
        elif start := find_branch_start(request.sampling_params):
            # A branch that matched a sibling's new recurrent state would wait a step for it, and
            # the whole queue behind it too.
            hashes, first = request.block_hashes, start // self.hash_block_size
            hashes[first:] = [BlockHash(secrets.token_bytes(32)) for _ in hashes[first:]]
        super().add_request(request)

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        if not (context := self._contexts.get(request)):
            return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        request.block_hashes = context.hashes
        blocks, num_cached, *_ = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        unit = self._sparse_managers[0].cache_hit_alignment_tokens
        prefix_end, context_end = (
            (length - self.num_hash_lookahead_tokens) // unit * unit
            for length in (find_prefix_len(request.sampling_params), context.length)
        )
        if num_cached < prefix_end:
            context.checkpoint = prefix_end
        else:
            # A recurrent state takes as much room as a block, and a step of its own.
            context.checkpoint = context_end if context_end - num_cached >= self.block_size else 0
        return blocks, num_cached, 0, False

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, *num_cached_tokens: int
    ) -> int:
        """A state can be kept only where a step ends. No other place is worth ending one."""
        if not (context := self._contexts.get(request)):
            return super()._mamba_block_aligned_split(request, num_new_tokens, *num_cached_tokens)
        distance = context.checkpoint - request.num_computed_tokens - sum(num_cached_tokens)
        return min(num_new_tokens, distance) if distance > 0 else num_new_tokens

    def _end_at_checkpoint(
        self, stock: Callable[..., object], request: Request, *args: Any, **kwargs: Any
    ) -> object:
        """The cache is shown a prompt that ends at the checkpoint."""
        if not (context := self._contexts.get(request)):
            return stock(request, *args, **kwargs)
        prompt_len = request.num_prompt_tokens
        request.block_hashes = context.hashes[: context.checkpoint // self.hash_block_size]
        request.num_prompt_tokens = context.checkpoint + max(1, self.num_hash_lookahead_tokens)
        result = stock(request, *args, **kwargs)
        request.num_prompt_tokens = prompt_len
        return result

    def _free_passed_blocks(
        self, manager: Any, request_id: str, num_computed: int, prompt_len: int | None = None
    ) -> None:
        if context := self._contexts.get(self.requests[request_id]):
            # Or vLLM would take the rows past the checkpoint for a reply, and hold a state for it.
            prompt_len = None
            if not isinstance(manager, MambaManager):
                # A tree's last row may lie at its root, whose window reaches as far back as any.
                num_computed = min(num_computed, context.length)
        type(manager).remove_skipped_blocks(manager, request_id, num_computed, prompt_len)


def _mark(block_hash: BlockHash, num_layers: int) -> BlockHash:
    return BlockHash(hashlib.sha256(block_hash + num_layers.to_bytes(4)).digest())
