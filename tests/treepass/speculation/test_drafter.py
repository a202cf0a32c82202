"""The drafter's own passes and cache, against `transformers` and vLLM's generation."""

import asyncio
from dataclasses import asdict

import pytest

from speculative.protocol import Grammar, Sampling, SequenceState
from tests.support.engines import (
    HAS_GPU,
    assert_exact,
    generate,
    random_query,
    random_tokens,
)
from tests.support.models import VOCAB_SIZE
from tests.support.rounds import assert_drafts_follow, calling

# They end on both sides of a block's edge.
PROMPTS = [random_tokens(length, length) for length in (2, 15, 33)]
SAMPLINGS = [
    Sampling(1, temperature=0),
    Sampling(2),
    Sampling(3, 0.7, top_p=0.8, logit_bias={70: 3}),
    Sampling(4, top_k=8, repetition_penalty=1.5),
    Sampling(5, min_p=0.3),
]


async def test_drafts_stay_exact_through_rewinds_beside_a_tree(drafter, engines, tiny_drafter):
    context, query = random_tokens("beside", 20), random_query("beside")
    for _ in ("cold", "cached"):
        scores, _ = await asyncio.gather(
            engines[1].scorer.score(context, query),
            assert_drafts_follow(tiny_drafter, drafter, PROMPTS),
        )
        assert_exact(scores, tiny_drafter, context, query)
    if not HAS_GPU:
        [sizes] = await drafter.llm.collective_rpc("traced_sizes")
        assert len(sizes) > 1


async def test_so_do_drafts_of_corrections_and_no_block_is_lost(drafter_ahead, tiny_drafter):
    await assert_drafts_follow(tiny_drafter, drafter_ahead, PROMPTS[1:])
    assert await drafter_ahead.llm.reset_prefix_cache()


async def test_it_samples_as_vllm_does(drafter, engines):
    with calling(drafter.address) as caller:
        ids = [caller.open(PROMPTS[1], sampling) for sampling in SAMPLINGS]
        for id_ in ids:
            caller.commit(id_)
        offers = await caller.get_offers(depth=6)
    for id_, sampling in zip(ids, SAMPLINGS, strict=True):
        keys = asdict(sampling) | {"max_tokens": 6, "ignore_eos": True}
        keys["allowed_token_ids"] = list(range(VOCAB_SIZE))
        expected = (await generate(engines[1], PROMPTS[1], **keys)).outputs[0].token_ids
        assert offers[id_].chains == [list(expected)]


@pytest.mark.parametrize(("room", "depth"), [(4, 4), (3, 0), (0, 0)])
async def test_drafts_end_with_the_drafters_window(drafter, room, depth):
    with calling(drafter.address) as caller:
        id_ = caller.open(random_tokens(room, drafter.llm.model_config.max_model_len - room))
        caller.commit(id_)
        offers = await caller.get_offers(depth=4)
    assert sum(len(offer.chains[0]) for offer in offers.values()) == depth


@pytest.mark.parametrize("has_grammar", [False, True])
async def test_a_draft_ends_once_it_is_unlikely(drafter, has_grammar):
    grammar = Grammar("xgrammar", "REGEX", "[a-z]{40}", frozenset({2}), len(PROMPTS[1]))
    depths = []
    for min_chance in (0, 0.9):
        with calling(drafter.address) as caller:
            id_ = caller.open(PROMPTS[1], grammar=grammar if has_grammar else None)
            caller.commit(id_)
            offers = await caller.get_offers(depth=6, min_chance=min_chance)
        depths.append(len(offers[id_].chains[0]))
    assert depths[0] == 6 > depths[1] > 0


async def test_on_shared_cores_it_reads_a_step_for_each_turn(drafter):
    with calling(drafter.address) as caller:
        id_ = caller.open(random_tokens("turns", 1000), reads_in_turn=True)
        caller.ask()
        await asyncio.sleep(1)  # enough to read it all, if it did not wait
        num_turns = 1
        while caller.ask(gives_turn=True).states.get(id_) is not SequenceState.READY:
            num_turns += 1
    assert 1000 // (384 if HAS_GPU else 64) < num_turns < 20


async def test_texts_that_outgrow_the_cache_take_turns(drafter_ahead):
    with calling(drafter_ahead.address) as caller:
        ids = [caller.open(random_tokens(f"large {n}", 450)) for n in range(4)]
        for id_ in ids:
            caller.commit(id_)
        reply = await asyncio.to_thread(caller.ask)
        assert 0 < len(reply.offers) < len(ids)
        assert SequenceState.UNREAD in reply.states.values()
        for id_ in reply.offers:
            caller.close(id_)
        for id_ in caller.texts:
            caller.commit(id_)
        assert (await caller.get_offers()).keys() == caller.texts.keys()
