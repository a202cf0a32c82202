"""A cache too small for its load, under synchronous scheduling."""

import asyncio
from collections import Counter

from tests.support.engines import assert_exact, random_query, random_tokens, running


async def test_scores_are_exact_after_preemption(tiny_model):
    model = tiny_model("qwen3")
    cramped = {
        "async_scheduling": False,
        "max_model_len": 256,
        "num_gpu_blocks_override": 20,
        "long_prefill_token_threshold": 24,
        "scheduler_reserve_full_isl": False,
    }
    cases = [(random_tokens(seed, 17 + seed), random_query(seed, 40, 8)) for seed in range(8)]
    async with running(model, **cramped) as engine:
        await engine.llm.collective_rpc("record_chunks")
        batch = await asyncio.gather(*(engine.scorer.score(*case) for case in cases))
        [chunks] = await engine.llm.collective_rpc("recorded_chunks")

    beginnings = Counter(request_id for request_id, start, _ in chunks if start == 0)
    assert max(beginnings.values()) > 1, "no request was preempted inside its tree"
    for scores, case in zip(batch, cases, strict=True):
        assert_exact(scores, model, *case)
