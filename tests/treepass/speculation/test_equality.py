"""Output with drafts equals output without them."""

import asyncio

import numpy as np
import pytest

from speculative.options import SpeculationOptions
from tests.support.engines import assert_exact, call_worker, random_query, random_tokens
from tests.support.generation import (
    CHAIN,
    REJECTION,
    SAMPLINGS,
    TREE,
    assert_same_output,
    completion,
    count_drafts,
    tokens,
)
from tests.support.scripted import ScriptedModel, following, serving
from tests.support.tokenizers import byte_level

shapes = pytest.mark.parametrize("options", [CHAIN, TREE], ids=["chain", "tree"])


@shapes
@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
async def test_every_sampling(pair, options, sampling):
    accepted, rejected = count_drafts(await pair.compare(completion(**sampling), options))
    assert accepted > 0
    assert rejected > 0


@shapes
async def test_a_mixed_batch(pair, options):
    bodies = [completion(**keys, seed=n, logprobs=2) for n, keys in enumerate(SAMPLINGS.values())]
    bodies[1]["speculation"] = False
    accepted = [count_drafts(r)[0] for r in await pair.compare_together(bodies, options)]
    assert [count > 0 for count in accepted] == [True, False, *[True] * (len(bodies) - 2)]


@pytest.mark.parametrize("source", ["in turn", "ahead", "lookup"])
async def test_drafts_that_are_written_into_a_prepared_step(pair, drafter_ahead, source):
    if source == "ahead":
        await pair.connect(drafter_ahead.address)
    pair.pool = None if source == "lookup" else pair.pool
    few = {"allowed_token_ids": [70, 71]} if source == "lookup" else {}
    bodies = [completion(**keys, seed=n, logprobs=2) for n, keys in enumerate(SAMPLINGS.values())]
    bodies[0] |= few
    await call_worker(pair.engine, "overlap_steps", True)
    try:
        responses = await pair.compare_together(bodies)
    finally:
        await call_worker(pair.engine, "overlap_steps", False)
    assert all(count_drafts(response)[0] for response in responses[: 1 if few else None])


async def test_greedy_trees_follow_transformers_and_take_other_paths_than_the_first(pair, model):
    prompt = random_tokens("trees", 21)
    body = completion(prompt=prompt, temperature=0)
    text = prompt + tokens(await pair.generate(body, TREE))
    assert text[21:] == [model.next_logprobs(text[:n]).argmax() for n in range(21, len(text))]
    # Only its alternatives can save steps over the same chains.
    num_tree_steps = len(pair.steps)
    await pair.generate(body | {"cache_salt": "chain"}, CHAIN)
    assert num_tree_steps <= len(pair.steps) - num_tree_steps - 2
    # The blocks that those paths were moved into are now in the prefix cache.
    query = random_query(0)
    scores = await pair.engine.scorer.score(text, query)
    assert scores.num_cached_tokens >= 64
    assert_exact(scores, model, text, query)


@shapes
@pytest.mark.parametrize(
    "keys",
    [{"logprobs": 0}, {"logprobs": 3}, {"echo": True}, {"n": 3}, {"prompt": ["a b", "c"]}],
    ids=str,
)
async def test_options_that_drafting_honours(pair, options, keys):
    assert count_drafts(await pair.compare(completion(**keys), options))[0] > 0


async def test_prompt_logprobs(pair):
    drafted, plain = [
        await pair.generate(completion(prompt_logprobs=0, speculation=on)) for on in (True, False)
    ]
    assert count_drafts(drafted)[0] > 0
    assert len(drafted["choices"][0]["prompt_logprobs"]) == drafted["usage"]["prompt_tokens"]
    assert_same_output(drafted, plain)


async def test_chat_with_no_top_logprobs(pair):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "seed": 3}
    body |= {"logprobs": True, "top_logprobs": 0, "ignore_eos": True}
    drafted, plain = [await pair.generate(body | {"speculation": on}) for on in (True, False)]
    ours, theirs = [r["choices"][0]["logprobs"]["content"] for r in (drafted, plain)]
    assert count_drafts(drafted)[0] > 0
    assert ours == [e | {"logprob": pytest.approx(e["logprob"], abs=1e-4)} for e in theirs]


@pytest.mark.parametrize("cause", ["end_of_text", "stop_string", "max_tokens"])
async def test_a_stop_inside_an_accepted_run(pair, exit_stack, cause):
    prompt, letters = random_tokens("stop", 9), byte_level().encode("a b c d e f g h i j")
    body = completion(prompt=prompt, allowed_token_ids=[*letters, 2], seed=5, logprobs=1)
    plain = tokens(await pair.generate(body | {"speculation": False}))

    perfect = ScriptedModel(lambda text: following(prompt + plain)(text))
    await pair.connect(exit_stack.enter_context(serving(perfect)).address)
    num_cut = 0
    for n in range(8, 14):
        keys = {"max_tokens": n}
        if cause == "end_of_text":
            keys = {"ignore_eos": False, "seed": n, "min_tokens": 4}
            plain = tokens(
                await pair.generate(body | keys | {"speculation": False, "ignore_eos": True})
            )
        elif cause == "stop_string":
            keys = {"stop": byte_level().decode(plain[3:n], True)}
        pair.steps.clear()
        response = await pair.compare(body | keys)
        steps = pair.steps[len(tokens(response)) :]  # after the plain run's
        assert count_drafts(response)[0] == len(tokens(response)) - len(steps)
        num_cut += 1 < steps[-1].num_tokens < 1 + CHAIN.max_depth
    assert num_cut


@shapes
async def test_up_to_the_length_limit(pair, options):
    for length in (490, 491, 509, 511):
        body = completion(prompt=random_tokens(length, length), max_tokens=512 - length)
        response = await pair.compare(body, options)
        assert response["usage"]["total_tokens"] == 512


@shapes
async def test_under_preemption(pair, options):
    # All the prompts fit the cache at once, and their outputs do not.
    bodies = [completion(prompt=random_tokens(n, 230), max_tokens=60, seed=n) for n in range(6)]
    await pair.engine.llm.collective_rpc("record_starts")
    responses = await pair.compare_together(bodies, options)
    [starts] = await pair.engine.llm.collective_rpc("recorded_starts")
    assert len(starts) > len(dict(starts)), "no request was preempted"
    assert all(count_drafts(response)[0] for response in responses)


@shapes
async def test_decisions_and_generation_interleaved_are_each_as_alone(pair, model, options):
    # Each shape has its own seeds, so that its plain texts are also generated beside decisions.
    bodies = [completion(seed=10 * options.paths + n, max_tokens=64) for n in range(3)]
    generating = asyncio.ensure_future(pair.compare_together(bodies, options))
    cases = []
    while not generating.done():
        case = random_tokens(f"{options}{len(cases)}", 70), random_query(len(cases))
        cases.append((await pair.engine.scorer.score(*case), *case))
    assert all(count_drafts(response)[0] for response in await generating)
    assert len(cases) > 5
    for scores, context, query in cases[::4]:
        assert_exact(scores, model, context, query)


async def test_an_adaptive_depth_varies_and_changes_nothing(pair):
    await pair.compare(completion(max_tokens=200), SpeculationOptions(max_wait_ms=120_000))
    assert {step.num_drafted for step in pair.steps[201:]} > {0}


async def test_rejection_sampling_is_plain_decoding_when_greedy(pair):
    assert count_drafts(await pair.compare(completion(temperature=0), REJECTION))[0] > 0


async def test_a_prediction_needs_no_drafter_and_survives_edits(pair):
    letters = np.unique(byte_level().encode("0 1 2 3 4 5 6 7 8 9 ! ? ; ( ) + = % &"))
    body = completion(allowed_token_ids=letters.tolist(), max_tokens=200, temperature=2)
    text = (await pair.generate(body | {"speculation": False}))["choices"][0]["text"]
    edited = text[:50] + "an insertion" + text[50:120] + text[135:]
    pair.pool = None
    response = await pair.compare(body | {"prediction": {"type": "content", "content": edited}})
    accepted, rejected = count_drafts(response)
    assert accepted > 100
    assert rejected > 0


async def test_repeats_are_looked_up_without_a_drafter(pair):
    pair.pool = None
    body = completion(allowed_token_ids=[70, 71], max_tokens=100)
    plain = await pair.generate(body | {"speculation": False})
    looked_up = await pair.generate(body)
    assert_same_output(looked_up, plain)
    assert min(count_drafts(looked_up)) > 10
    without = await pair.generate(body, CHAIN.model_copy(update={"lookup": False}))
    assert count_drafts(without) == (0, 0)


async def test_drafts_keep_to_the_grammar(pair):
    """The random model would hardly ever guess the one token that is allowed."""
    body = completion(structured_outputs={"regex": "(0[12]!){16}"}, max_tokens=48)
    accepted, rejected = count_drafts(await pair.compare(body))
    assert accepted > 3 * rejected


@shapes
async def test_a_drafter_that_runs_ahead_changes_nothing(pair, drafter_ahead, options):
    await pair.connect(drafter_ahead.address)
    bodies = [completion(**keys, seed=n) for n, keys in enumerate(SAMPLINGS.values())]
    assert all(count_drafts(r)[0] for r in await pair.compare_together(bodies, options))


async def test_running_ahead_loses_no_draft_to_a_correction_that_it_foresaw(pair, exit_stack):
    body = completion(prompt=[5, 6, 7], max_tokens=100)
    text = [5, 6, 7, *tokens(await pair.generate(body | {"speculation": False}))]
    model = ScriptedModel(following(text, mistakes=range(0, len(text), 7)))
    await pair.connect(exit_stack.enter_context(serving(model, runs_ahead=True)).address)
    pair.steps.clear()
    assert tokens(await pair.generate(body)) == text[3:]
    # After the prefill, and the step during which the first draft is made.
    assert all(step.num_drafted for step in pair.steps[2:-1])
    assert len(pair.steps) < 35
