"""Models that the tree pass cannot score exactly."""

import asyncio
from contextlib import closing

import pytest

from speculative import Draft
from tests.support.engines import HAS_GPU, assert_exact, random_query, random_tokens, running
from tests.support.generation import CHAIN, Pair, completion, count_drafts, tokens, verify
from treepass.config import EngineFeatures
from treepass.frontend.engine import Engine
from treepass.frontend.scorers import BranchScorer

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
    dtype = "bfloat16" if is_half else "float32"
    async with running(model, EngineFeatures(CHAIN), dtype=dtype) as engine:
        assert isinstance(engine.scorer, BranchScorer)
        for _ in range(2):
            batch = await asyncio.gather(*(engine.scorer.score(*case) for case in cases))
            for scores, case in zip(batch, cases, strict=True):
                assert_exact(scores, model, *case, tolerance=0.3 if is_half else 1e-4)
        if not is_half:
            await assert_generates_and_verifies(engine, model, prefix)
    assert "Scoring with a request per branch" in caplog.text
    assert obstacle in caplog.text


async def assert_generates_and_verifies(engine, model, prompt):
    """With drafts where the model can take them."""
    text = list(prompt)
    for _ in range(20):
        text.append(int(model.next_logprobs(text).argmax()))
    truth = text[len(prompt) :]
    body = completion(prompt=prompt, temperature=0, max_tokens=20)

    async def perfect(requests):
        return {a.sequence_id: Draft.of([text[len(a.text) :][: a.depth]]) for a in requests}

    with closing((pair := Pair(engine, perfect)).relay):
        response = await pair.generate(body)
    assert tokens(response) == truth
    assert bool(count_drafts(response)[0]) == ("recurrent layers" not in engine.draft_obstacles)
    paths = [[truth[0], truth[1] ^ 1], truth[:4]]
    verdict = await verify(engine, prompt_token_ids=prompt, paths=paths, temperature=0)
    assert (verdict.token_ids, verdict.best_path) == (truth[:5], 1)


async def test_vllms_own_speculation_works_beside_decisions(tiny_model):
    model, case = tiny_model("qwen3"), (random_tokens(0, 40), random_query(0, 4, 3))
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    async with running(model, EngineFeatures(CHAIN), speculative_config=ngram) as engine:
        body = completion(prompt=[5, 6] * 8, allowed_token_ids=[5, 6], max_tokens=12)
        with closing((pair := Pair(engine, None)).relay):
            response, scores = await asyncio.gather(pair.generate(body), engine.scorer.score(*case))
    assert len(tokens(response)) == 12
    assert_exact(scores, model, *case)


@pytest.mark.parametrize(
    ("family", "engine_args", "obstacle"),
    [
        ("lfm2", {}, "recurrent layers"),
        (
            "qwen3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "vLLM's own speculation",
        ),
    ],
)
async def test_a_drafter_is_refused_at_start(tiny_model, family, engine_args, obstacle):
    features = EngineFeatures(CHAIN, drafter_args={"model": "unused"})
    with pytest.raises(ValueError, match=f"cannot verify drafts with {obstacle}"):
        await Engine.start(tiny_model(family).path, engine_args, features=features)
