import pytest
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from tests.support.engines import random_query, random_tokens
from treepass.messages.payload import tree_params
from treepass.scheduler.hashing import make_hasher


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_prefix_is_hashed_once_for_each_salt_and_adapter_to_vllms_own_hashes(lookahead):
    init_none_hash(sha256)
    hashed = []
    ours = make_hasher(16, lambda block: hashed.append(block) or sha256(block), lookahead)
    stock = get_request_block_hasher(16, sha256, lookahead)

    def count_hashed(prefix, context, salt=None, adapter=None):
        prompt = random_tokens(prefix, 160) + random_tokens(context, 40)
        found, expected = (
            Request(
                "",
                prompt,
                tree_params(random_query(0), 160),
                None,
                cache_salt=salt,
                lora_request=adapter and LoRARequest(adapter, 1, adapter),
                block_hasher=hasher,
            )
            for hasher in (ours, stock)
        )
        assert found.block_hashes == expected.block_hashes
        count = len(hashed)
        hashed.clear()
        return count

    counts = [count_hashed(*case) for case in ("ax", "ay", "by", "ays", "aysl", "axsl", "axsm")]
    assert counts == [12, 2 + lookahead, 12, 12, 12, 2 + lookahead, 12]
