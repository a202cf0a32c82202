"""The tree pass through every kind of layer, against `transformers`."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

from speculative.noise import gumbel_noise
from tests.support.engines import (
    HAS_GPU,
    assert_exact,
    call_worker,
    generate,
    random_query,
    random_tokens,
    running,
)
from tests.support.generation import CHAIN, TREE, Pair, completion, count_drafts, tokens
from tests.support.models import FAMILIES
from tests.support.rounds import assert_drafts_follow, assert_generates_and_verifies
from tests.support.states import assert_reads_states
from treepass.config.build import EngineFeatures
from treepass.frontend.drafter import Drafter
from treepass.frontend.engine import Engine
from treepass.frontend.scorers import BranchScorer, TreeScorer

SMALL_STEPS = {"max_model_len": 512, "max_num_batched_tokens": 64}
PREFIX = random_tokens("prefix", 150)
# Longer than any window. The last has fewer tokens than a convolution reads, and paths that
# outgrow the window.
CASES = [(PREFIX + random_tokens(n, n), random_query(n, 20, 8)) for n in (130, 10, 1)]
CASES.append(([5], random_query(3, 6, 40)))
# Each fits one step. They have nothing cached before them, a few rows of context, and none.
SHORT_CASES = [(c, random_query(len(c), 4, 3)) for c in ([5, 6], [*PREFIX, 9], PREFIX[:144])]
SCANNING_FAMILIES = ("qwen3_5", "granitemoehybrid", "nemotron_h", "mamba2")


def choose_precision(family):
    """vLLM's GPU kernels for gated delta nets take 16-bit floats only."""
    is_half = HAS_GPU and family.startswith("qwen3_5")
    return ({"dtype": "float16"}, 0.1) if is_half else ({}, 1e-4)


async def score_all(scorer, cases=CASES):
    calls = (scorer.score(*case, prefix_len=len(PREFIX) * (len(case[0]) > 150)) for case in cases)
    return await asyncio.gather(*calls)


async def assert_all_exact(engine, model, tolerance, cases=CASES):
    assert isinstance(engine.scorer, TreeScorer)
    batch = await score_all(engine.scorer, cases)
    for scores, case in zip(batch, cases, strict=True):
        assert_exact(scores, model, *case, tolerance)
    return batch


@pytest.mark.parametrize(
    "family",
    [
        # In float32 it takes Triton's backend, whose builder we mend for chunks.
        pytest.param(family, marks=[pytest.mark.gpu] * (family == "llama4_text"))
        for family in sorted(FAMILIES.keys() - {"qwen3"})
    ],
)
async def test_a_family_is_exact(tiny_model, family):
    model, (precision, tolerance) = tiny_model(family), choose_precision(family)
    async with running(model, EngineFeatures(TREE), **SMALL_STEPS, **precision) as engine:
        assert await call_worker(engine, "has_mrope") == (family == "qwen3_5")
        await call_worker(engine, "record_chunks")
        cold, _ = [await assert_all_exact(engine, model, tolerance) for _ in range(2)]
        assert any(start for _, start, _ in await call_worker(engine, "recorded_chunks"))
        if engine.llm.vllm_config.cache_config.enable_prefix_caching:
            assert [scores.num_cached_tokens for scores in cold] == [0, 144, 144, 0]
        await call_worker(engine, "record_steps")
        for cases in (SHORT_CASES[:1], SHORT_CASES):
            await assert_all_exact(engine, model, tolerance, cases)
        first, *_ = await call_worker(engine, "recorded_steps")
        assert first["is_whole"] == family.startswith(SCANNING_FAMILIES)
        await assert_reads_states(engine, model, [*PREFIX, 8], tolerance)
        await assert_trees_left_nothing(engine, model, tolerance)
        await assert_generates_and_verifies(engine, model, PREFIX)


async def assert_trees_left_nothing(engine, model, tolerance):
    """Text that begins like a tree's prompt finds the most in the cache."""
    for context, query in CASES:
        for prompt in ([*context, 7], context + query.tree.tokens.tolist()):
            output = await generate(engine, prompt, max_tokens=1, temperature=0, logprobs=5)
            expected = model.next_logprobs(prompt)
            for token, entry in output.outputs[0].logprobs[0].items():
                assert entry.logprob == pytest.approx(expected[token], abs=tolerance)


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma4_text", "gpt_oss", "qwen3_5", "nemotron_h", "mamba2", "lfm2"]
)
async def test_a_family_drafts_exactly(tiny_model, family):
    model, (precision, tolerance) = tiny_model(family), choose_precision(family)
    features = EngineFeatures(is_drafter=True)
    async with running(model, features, **SMALL_STEPS, **precision) as engine:
        drafter = await Drafter.start(engine, "127.0.0.1", runs_ahead=True)
        for _ in ("cold", "cached"):
            await assert_drafts_follow(model, drafter, [PREFIX[:70], PREFIX[:13]], tolerance)
        assert await engine.llm.reset_prefix_cache()


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "granitemoehybrid"])
async def test_long_texts_with_a_drafter_of_the_same_family(tiny_model, tmp_path, family):
    """They cross the blocks at which recurrent states are kept, with drafts of every length."""
    model, (precision, tolerance) = tiny_model(family), choose_precision(family)
    small = model.imitate(tmp_path)
    args = SMALL_STEPS | precision
    async with (
        running(model, EngineFeatures(CHAIN, {"model": small.path}), **args) as engine,
        running(small, EngineFeatures(is_drafter=True), **args) as drafting,
    ):
        pair = Pair(engine, tool_parser=None)
        await pair.connect((await Drafter.start(drafting, "127.0.0.1", runs_ahead=True)).address)
        await call_worker(engine, "record_starts")
        await engine.scorer.score([5], random_query(1, 2))
        await pair.generate(completion(prompt=[6], max_tokens=2))
        deciding, generating = await call_worker(engine, "recorded_block_counts")
        assert generating - deciding == (0 if family == "gemma2" else CHAIN.max_depth)

        prompts = [PREFIX, PREFIX[:9], PREFIX[:60]]
        bodies = [completion(prompt=p, max_tokens=150) for p in prompts]
        bodies[2]["speculation"] = False
        *responses, _ = await asyncio.gather(
            *map(pair.generate, bodies), assert_all_exact(engine, model, tolerance)
        )
        texts = [prompt + tokens(r) for prompt, r in zip(prompts, responses, strict=True)]
        # What the drafted steps left in the prefix cache.
        await assert_all_exact(engine, model, tolerance, [(t, random_query(1)) for t in texts])
    assert all(min(count_drafts(response)) > 5 for response in responses[:2])
    for prompt, text in zip(prompts, texts, strict=True):
        logits = model.module(torch.tensor([text])).logits[0, len(prompt) - 1 : -1]
        positions = np.arange(len(prompt) - 1, len(text) - 1)[:, None]
        noise = gumbel_noise(bodies[0]["seed"], positions, np.arange(logits.shape[1]))
        logits = logits + torch.from_numpy(noise)
        chosen = logits.gather(1, torch.tensor(text[len(prompt) :])[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < tolerance


@pytest.mark.skipif(HAS_GPU, reason="takes two cards")
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2", "gpt_oss"])
async def test_two_ranks_are_exact(tiny_model, family):
    async with running(tiny_model(family), **SMALL_STEPS, tensor_parallel_size=2) as engine:
        await assert_all_exact(engine, tiny_model(family), 1e-4)
        await assert_reads_states(engine, tiny_model(family), PREFIX[:20], 1e-4)


@pytest.mark.parametrize(
    ("family", "num_blocks"), [("qwen3", 20), ("gemma2", 36), ("lfm2", 26), ("qwen3_5_text", 12)]
)
async def test_scores_are_exact_after_preemption(tiny_model, family, num_blocks):
    model, (precision, tolerance) = tiny_model(family), choose_precision(family)
    cramped = {
        "async_scheduling": False,
        "max_model_len": 256,
        "max_num_seqs": 8,
        "num_gpu_blocks_override": num_blocks,
        "long_prefill_token_threshold": 24,
        "scheduler_reserve_full_isl": False,
    }
    cases = [(random_tokens(seed, 17 + seed), random_query(seed, 40, 8)) for seed in range(8)]
    async with running(model, **cramped, **precision) as engine:
        await call_worker(engine, "record_chunks")
        await assert_all_exact(engine, model, tolerance, cases)
        chunks = await call_worker(engine, "recorded_chunks")
    beginnings = Counter(request_id for request_id, start, _ in chunks if start == 0)
    assert max(beginnings.values()) > 1, "no request was preempted inside its tree"


async def test_an_fp8_cache_gives_the_branch_scorers_results(tiny_model):
    """On a GPU, FlashAttention rounds the softmax's weights to FP8, and our kernel does not."""
    model, (context, query) = tiny_model("qwen3"), CASES[1]
    precision, tolerance = ({"dtype": "bfloat16"}, 0.3) if HAS_GPU else ({}, 0.02)
    async with running(model, **SMALL_STEPS, **precision, kv_cache_dtype="fp8") as engine:
        assert isinstance(engine.scorer, TreeScorer)
        tree = await engine.scorer.score(context, query)
        branch = await BranchScorer(engine.inputs).score(context, query)
    np.testing.assert_allclose(tree.logprobs, branch.logprobs, rtol=0, atol=tolerance)
    assert 1e-3 < np.abs(tree.logprobs - model.score(context, query)).max() < 1


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle", "mtp"])
async def test_trees_are_exact_beside_vllms_own_speculation(tiny_model, tmp_path, method):
    family = "qwen3_5_text" if method == "mtp" else "qwen3"
    model, (precision, tolerance) = tiny_model(family), choose_precision(family)
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        speculation["prompt_lookup_max"] = 2
    elif method == "draft_model":
        speculation["model"] = model.path
    elif method == "eagle":
        speculation["model"] = model.make_eagle_head(tmp_path)
    else:
        model = model.with_mtp_head(tmp_path)
    greedy = {"max_tokens": 30, "temperature": 0, "ignore_eos": True, "allowed_token_ids": [5, 6]}
    args = SMALL_STEPS | precision | {"speculative_config": speculation}
    async with running(model, EngineFeatures(CHAIN), **args) as engine:
        beside, _ = await asyncio.gather(
            generate(engine, [5, 6] * 8, **greedy), assert_all_exact(engine, model, tolerance)
        )
        # Its last row has a step to itself, which vLLM would run as a drafted decode.
        query = random_query(7, 8)
        case = random_tokens("last row", 65 - len(query.tree)), query
        await assert_all_exact(engine, model, tolerance, [case])
        await assert_reads_states(engine, model, PREFIX[:20], tolerance)
    text = [5, 6] * 8
    for token in beside.outputs[0].token_ids:
        logprobs = model.next_logprobs(text)
        assert logprobs[token] > logprobs[[5, 6]].max() - tolerance
        text.append(token)


async def test_an_obstacle_is_logged_and_the_branch_scorer_is_exact(tiny_model, caplog):
    model = tiny_model("lfm2")
    async with running(model, kv_sharing_fast_prefill=True) as engine:
        assert isinstance(engine.scorer, BranchScorer)
        for scores, case in zip(await score_all(engine.scorer), CASES, strict=True):
            assert_exact(scores, model, *case)
    assert "the tree pass is not exact with kv_sharing_fast_prefill" in caplog.text


@pytest.mark.parametrize(
    ("family", "engine_args", "obstacle"),
    [
        ("lfm2", {}, "recurrent layers take no trees"),
        (
            "qwen3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "cannot verify drafts with vLLM's own speculation",
        ),
    ],
)
async def test_a_drafter_is_refused_at_start(tiny_model, family, engine_args, obstacle):
    features = EngineFeatures(TREE, drafter_args={"model": "unused"})
    with pytest.raises(ValueError, match=obstacle):
        await Engine.start(tiny_model(family).path, engine_args, features=features)
