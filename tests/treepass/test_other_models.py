"""Models that the tree pass cannot score exactly."""

import asyncio

import pytest

from tests.support.engines import HAS_GPU, assert_exact, random_query, random_tokens, running
from treepass.scorers import BranchScorer

OBSTACLES = {
    "gemma2": "a sliding window, soft-capped attention",
    "qwen3_5_text": "GatedDeltaNet",
    "mamba2": "MambaMixer2",
    "lfm2": "ShortConv",
}


@pytest.mark.parametrize(("family", "obstacle"), OBSTACLES.items())
async def test_the_branch_scorer_is_chosen_logged_and_exact(tiny_model, caplog, family, obstacle):
    model = tiny_model(family)
    # vLLM's GPU kernel for Gated DeltaNet takes 16-bit floats only. In bfloat16,
    # `transformers` itself is 0.25 off its float32 scores on this model.
    is_half = HAS_GPU and family == "qwen3_5_text"
    prefix = random_tokens("prefix", 150)
    # The second round finds the prefix cached; a prompt of 161 tokens ends in a one-token step.
    cases = [(prefix + random_tokens(n, n), random_query(n, 4, 3)) for n in (1, 9, 10, 40)]
    async with running(model, dtype="bfloat16" if is_half else "float32") as engine:
        assert isinstance(engine.scorer, BranchScorer)
        for _ in range(2):
            batch = await asyncio.gather(*(engine.scorer.score(*case) for case in cases))
            for scores, case in zip(batch, cases, strict=True):
                assert_exact(scores, model, *case, tolerance=0.3 if is_half else 1e-4)
    assert "Scoring with a request per branch" in caplog.text
    assert obstacle in caplog.text
