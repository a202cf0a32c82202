"""A round decoded inside one step, against an engine step for each token."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from speculative import DraftRequest, Sampling
from tests.support.engines import HAS_GPU, assert_exact, random_query, random_tokens
from tests.support.models import VOCAB_SIZE

KINDS = [
    {"sampling": Sampling(1, temperature=0)},
    {"sampling": Sampling(2)},
    {"sampling": Sampling(3, 0.7, top_p=0.8, logit_bias={70: 3}), "paths": 4},
    {"sampling": Sampling(4, top_k=8), "with_distribution": True},
]


def make_request(length, depth, kind):
    text = np.array(random_tokens(length, length), np.int32)
    return DraftRequest(f"{length}-{depth}", text, depth=depth, vocab_size=VOCAB_SIZE, **kind)


def assert_same_draft(ours, theirs):
    assert ours.tree.tokens.tolist() == theirs.tree.tokens.tolist()
    assert ours.tree.depths.tolist() == theirs.tree.depths.tolist()
    assert bool(ours.distribution) == bool(theirs.distribution)
    if ours.distribution:
        expected = np.sort(theirs.distribution.probabilities)[:, -8:]
        assert np.sort(ours.distribution.probabilities)[:, -8:] == pytest.approx(expected, abs=1e-4)


async def test_mixed_rollouts_beside_a_tree_equal_generation(drafter, engines, tiny_drafter):
    assert drafter.can_roll_out
    sizes = [(1, 3), (14, 6), (16, 1), (17, 2), (31, 5), (32, 4), (47, 6), (100, 3), (15, 1)]
    requests = [make_request(*size, KINDS[n % len(KINDS)]) for n, size in enumerate(sizes)]
    context, query = random_tokens("beside", 20), random_query("beside")
    for _ in ("cold", "cached"):
        scores, drafts = await asyncio.gather(
            engines[1].scorer.score(context, query), drafter.draft_all(requests)
        )
        assert_exact(scores, tiny_drafter, context, query)
        generated = await replace(drafter, can_roll_out=False).draft_all(requests)
        for request in requests:
            assert drafts[request.sequence_id].tree.depths.max() + 1 == request.depth
            assert_same_draft(drafts[request.sequence_id], generated[request.sequence_id])
    if not HAS_GPU:
        [sizes] = await drafter.llm.collective_rpc("traced_sizes")
        assert len(sizes) > 1


@pytest.mark.parametrize(("room", "depth"), [(2, 2), (1, 1), (0, 0)])
async def test_a_draft_ends_with_the_drafters_window(drafter, room, depth):
    request = make_request(drafter.llm.model_config.max_model_len - room, 4, KINDS[0])
    assert len((await drafter.draft_all([request]))[request.sequence_id].tree) == depth
