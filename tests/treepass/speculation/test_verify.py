"""Callers' drafts, and rejection sampling, on the real engine."""

import asyncio

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import chisquare

from tests.support.engines import random_tokens
from tests.support.generation import REJECTION, completion, count_drafts, tokens, verify
from tests.support.models import VOCAB_SIZE

PROMPT = random_tokens("verify", 40)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {}, {"temperature": 0.6, "top_k": 30, "top_p": 0.9}], ids=str
)
async def test_a_tree_is_accepted_as_far_as_generation_would_go(pair, sampling):
    body = completion(prompt=PROMPT, max_tokens=8, seed=-3, speculation=False, **sampling)
    truth = tokens(await pair.generate(body))
    wrong = (truth[5] + 1) % VOCAB_SIZE
    paths = [[], [wrong, *truth], truth[:2], [*truth[:5], wrong, 9], [*truth[:5]]]
    response = await verify(pair.engine, prompt_token_ids=PROMPT, paths=paths, seed=-3, **sampling)
    assert (response.token_ids, response.accepted, response.best_path) == (truth[:6], 5, 3)
    assert response.usage.model_dump() == {
        "prompt_tokens": 40,
        "cached_tokens": 32,
        "draft_tokens": 16,
    }


@pytest.mark.parametrize("num_decoys", [30, 100], ids=["chunked", "past the window"])
async def test_a_large_tree(pair, num_decoys):
    truth = tokens(await pair.generate(completion(prompt=PROMPT, max_tokens=7)))
    paths = [[truth[0], *random_tokens(n, 9)] for n in range(num_decoys)] + [truth[:6]]
    response = await verify(pair.engine, prompt_token_ids=PROMPT, paths=paths, seed=7)
    assert (response.token_ids, response.best_path) == (truth, num_decoys)


async def test_no_draft_after_one_token_is_a_plain_step(pair, model):
    response = await verify(pair.engine, prompt_token_ids=[9], paths=[[]], temperature=0)
    assert (response.token_ids, response.accepted) == ([model.next_logprobs([9]).argmax()], 0)


def top_four(logprobs):
    """The probabilities that `top_k` 4 leaves."""
    return softmax(np.where(logprobs >= np.sort(logprobs)[-4], logprobs, -np.inf))


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
async def test_draft_logits_keep_the_targets_distribution(pair, model, is_sparse):
    target = top_four(model.next_logprobs(PROMPT))
    likely, rng = np.argsort(-target)[:4], np.random.default_rng(0)
    token_ids, shares = likely[[3, 1]], [0.8, 0.2]
    dense = np.full((1, VOCAB_SIZE), -np.inf)
    dense[0, token_ids] = np.log(shares)
    logits = {"token_ids": [token_ids], "logits": [np.log(shares)]} if is_sparse else dense
    responses = await asyncio.gather(
        *(
            verify(
                pair.engine,
                prompt_token_ids=PROMPT,
                paths=[[int(token)]],
                draft_logits=logits,
                top_k=4,
                seed=seed,
            )
            for seed, token in enumerate(rng.choice(token_ids, 400, p=shares))
        )
    )
    counts = np.bincount([r.token_ids[0] for r in responses], minlength=VOCAB_SIZE)
    assert chisquare(counts[likely], 400 * target[likely]).pvalue > 0.01
    overlap = np.minimum(target[token_ids], shares).sum()
    assert np.mean([r.accepted for r in responses]) == pytest.approx(overlap, abs=0.07)


async def test_a_draft_from_the_target_itself_is_accepted_whole_across_chunks(pair, model):
    path = random_tokens("long", 300)
    with torch.no_grad():
        logits = model.module(torch.tensor([PROMPT + path])).logits[0, len(PROMPT) - 1 : -1]
    keys = {"prompt_token_ids": PROMPT, "paths": [path], "seed": 1}
    assert (await verify(pair.engine, **keys, draft_logits=logits.numpy())).accepted == 300


@pytest.mark.parametrize("runs_ahead", [False, True])
async def test_generation_by_rejection_sampling_keeps_the_targets_distribution(
    pair, model, drafter_ahead, runs_ahead
):
    if runs_ahead:
        await pair.connect(drafter_ahead.address)
    bodies = [completion(prompt=PROMPT[:8], top_k=4, seed=n, max_tokens=80) for n in range(16)]
    responses = await asyncio.gather(*(pair.generate(body, REJECTION) for body in bodies))
    assert all(min(count_drafts(response)) > 0 for response in responses)
    assert tokens(responses[0]) != tokens(await pair.generate(bodies[0] | {"speculation": False}))
    # Each token's place in its own distribution is uniform, if it was drawn from that.
    places, rng = [], np.random.default_rng(0)
    for output in map(tokens, responses):
        with torch.no_grad():
            rows = model.module(torch.tensor([PROMPT[:8] + output])).logits[0, 7:-1].numpy()
        for token, target in zip(output, map(top_four, rows), strict=True):
            assert target[token] > 0
            places.append(target[target > target[token]].sum() + rng.random() * target[token])
    assert chisquare(np.histogram(places, 8, (0, 1))[0]).pvalue > 0.01
