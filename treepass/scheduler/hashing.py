"""Hashes a prefix's blocks once, where vLLM would for every context that follows it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
from cachetools import LRUCache
from vllm.v1.core.kv_cache_utils import BlockHash, get_request_block_hasher
from vllm.v1.request import Request

from treepass.messages.payload import find_prefix_len

Hasher: TypeAlias = Callable[[Request], list[BlockHash]]

_MAX_REMEMBERED_BLOCKS = 2**16


def make_hasher(block_size: int, hash_function: Callable[[Any], bytes], lookahead: int) -> Hasher:
    stock = get_request_block_hasher(block_size, hash_function, lookahead)
    known: LRUCache[Hashable, list[BlockHash]] = LRUCache(_MAX_REMEMBERED_BLOCKS, getsizeof=len)

    def hash_new_blocks(request: Request) -> list[BlockHash]:
        prefix_len = find_prefix_len(request.sampling_params)
        num_blocks = min((prefix_len - lookahead) // block_size, _MAX_REMEMBERED_BLOCKS)
        if num_blocks <= 0 or request.block_hashes or request.mm_features:
            return stock(request)
        prefix = np.asarray(request._all_token_ids)[:prefix_len].tobytes()
        key = request.cache_salt, request.lora_request, prefix
        if hashes := known.get(key):
            request.block_hashes += hashes  # vLLM's hasher goes on from the last
            return stock(request)
        hashes = stock(request)
        known[key] = hashes[:num_blocks]
        return hashes

    return hash_new_blocks
