"""The tree pass on a real engine, against `transformers`, in float32."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from vllm.sampling_params import StructuredOutputsParams

from decision.calibration.correction import unpack
from decision.pipeline import decide
from speculative.options import SpeculationOptions
from speculative.target.sequence import Speculation
from tests.support.engines import (
    HAS_GPU,
    assert_exact,
    call_worker,
    eventually,
    generate,
    random_query,
    random_tokens,
    running,
)
from tests.support.replay import assert_replays, replay
from tests.support.schemas import AWKWARD, DEPENDENT, EXAMPLES
from tests.support.states import assert_states_exact, find_state, with_taps
from tests.support.tokenizers import byte_level
from tokentree.query import Fork, TreeQuery
from tokentree.scorer import Attachments, Reasoning
from treepass.config.build import EngineFeatures
from treepass.frontend.reasoner import EngineReasoner
from treepass.frontend.scorers import BranchScorer, TreeScorer
from treepass.frontend.watchdog import StallLimits
from treepass.messages.payload import speculation_args
from treeserve_client.wire.request import DecisionRequest

STEP_TOKENS = 256


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="module")
async def engine(model):
    sizes = {"max_model_len": 768, "max_num_batched_tokens": STEP_TOKENS}
    async with running(
        model, EngineFeatures(SpeculationOptions()), async_scheduling=True, **sizes
    ) as engine:
        yield engine


async def test_a_plain_attention_model_gets_the_tree_pass(engine):
    assert isinstance(engine.scorer, TreeScorer)


@pytest.mark.skipif(not HAS_GPU, reason="CUDA graphs need a GPU")
async def test_these_tests_run_under_cuda_graphs(engine):
    assert await call_worker(engine, "graph_mode") == "FULL"


@pytest.mark.parametrize("context_len", [1, 15, 16, 17, 100])
async def test_scores_are_exact_cold_and_cached(engine, model, context_len):
    context, query = random_tokens(context_len, context_len), random_query(context_len)
    cold = await engine.scorer.score(context, query)
    cached = await engine.scorer.score(context, query)
    assert (cold.num_cached_tokens, cached.num_cached_tokens) == (0, context_len // 16 * 16)
    assert cold.num_rows == len(query.tree)
    assert_exact(cold, model, context, query)
    assert_exact(cached, model, context, query)


async def test_a_batch_of_different_trees_beside_generation_is_exact(engine, model):
    prefix = random_tokens("prefix", 40)
    cases = [(prefix + random_tokens(seed, 3 * seed), random_query(seed % 5)) for seed in range(24)]
    greedy = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    beside, *batch = await asyncio.gather(
        generate(engine, prefix, **greedy), *(engine.scorer.score(*case) for case in cases)
    )
    for scores, case in zip(batch, cases, strict=True):
        assert_exact(scores, model, *case)
    alone = await generate(engine, prefix, **greedy)
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids


@pytest.mark.parametrize("rows_in_last_chunk", [1, 20])
async def test_a_tree_split_by_chunked_prefill_is_exact(engine, model, rows_in_last_chunk):
    """A last chunk of one row looks like a decode step to vLLM."""
    query = random_query(7, num_forks=20)
    cut = len(query.tree) - rows_in_last_chunk
    context = random_tokens(f"chunked {cut}", STEP_TOKENS - cut)
    await call_worker(engine, "record_chunks")
    scores = await engine.scorer.score(context, query)
    chunks = await call_worker(engine, "recorded_chunks")
    assert [(start, stop) for _, start, stop in chunks] == [(0, cut), (cut, len(query.tree))]
    assert_exact(scores, model, context, query)


async def test_a_tree_too_large_for_one_pass_is_split(engine, model):
    query = random_query(8, num_forks=24, max_depth=8)
    short, nearly_full = random_tokens(8, 30), random_tokens(9, engine.scorer.max_tokens - 40)
    scores = await replace(engine.scorer, max_rows=32).score(short, query)
    assert scores.num_rows > len(query.tree)
    assert_exact(scores, model, short, query)
    assert_exact(await engine.scorer.score(nearly_full, query), model, nearly_full, query)


async def test_a_plain_prompt_of_a_trees_tokens_is_not_served_from_its_cache(engine, model):
    context, query = random_tokens("poison", 32), random_query(10, num_forks=40)
    assert len(query.tree) > 48
    await engine.scorer.score(context, query)
    prompt = context + query.tree.tokens.tolist()
    output = await generate(engine, prompt, max_tokens=1, temperature=0, logprobs=5)
    assert output.num_cached_tokens == len(context)
    expected = model.next_logprobs(prompt)
    for token, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token], abs=1e-4)

    # Nor is the tree served from the blocks that the plain prompt has now left.
    again = await engine.scorer.score(context, query)
    assert again.num_cached_tokens == len(context)
    assert_exact(again, model, context, query)


@pytest.mark.gpu
@pytest.mark.parametrize("has_forks", [True, False])
async def test_hidden_states_are_exact_when_chunked_or_split(engine, model, has_forks):
    query = random_query(19, num_forks=20)
    query = with_taps(query, *([1, 2] if has_forks else [1]), has_forks=has_forks)
    context = random_tokens(f"tapped {has_forks}", STEP_TOKENS - len(query.tree) // 2)
    for scorer in (engine.scorer, replace(engine.scorer, max_rows=2)):
        assert_states_exact(await scorer.score(context, query), model, context, query)


@pytest.mark.gpu
async def test_a_shallow_step_skips_layers_and_keeps_its_blocks_apart(engine, model):
    context, whole = random_tokens("shallow", 40), random_query(20)
    shallow = with_taps(whole, 1, has_forks=False)
    await call_worker(engine, "record_layers")
    first, again = [await engine.scorer.score(context, shallow) for _ in range(2)]
    assert await call_worker(engine, "recorded_layers") == [1, 1]
    after = await engine.scorer.score(context, whole)
    assert [own.num_cached_tokens for own in (first, again, after)] == [0, 32, 0]
    assert_states_exact(again, model, context, shallow)
    assert_exact(after, model, context, whole)


@pytest.mark.gpu
async def test_a_generation_beside_shallow_requests_gets_every_layer(engine, model):
    prompt, query = random_tokens("deep", 20), with_taps(random_query(21), 1, has_forks=False)
    greedy = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    contexts = [prompt + random_tokens(n, 100) for n in range(12)]
    beside, *batch = await asyncio.gather(
        generate(engine, prompt, **greedy), *(engine.scorer.score(own, query) for own in contexts)
    )
    for scores, context in zip(batch, contexts, strict=True):
        assert_states_exact(scores, model, context, query)
    for token in beside.outputs[0].token_ids:
        assert model.next_logprobs(prompt).argmax() == token
        prompt.append(token)


async def test_a_decision_returns_the_state_before_each_answer(engine, model):
    request = DecisionRequest(schema=AWKWARD, contexts=["Why?"], trace=True, hidden_states=[2])
    [result] = (await decide(request, engine.as_executor("tiny"))).results
    for name in ("kind", "stars"):
        expected = find_state(model.module, result.trace[name].prompt_token_ids, 2)
        np.testing.assert_allclose(unpack(result.hidden_states[name][2]), expected, atol=3e-3)


async def test_a_salt_hides_the_cache(engine):
    context, query = random_tokens("salt", 40), random_query(11)
    await engine.scorer.score(context, query)
    salted = Attachments(cache_salt="salt")
    assert (await engine.scorer.score(context, query, attachments=salted)).num_cached_tokens == 0
    assert (await engine.scorer.score(context, query, attachments=salted)).num_cached_tokens == 32


async def test_the_branch_scorer_is_exact_with_a_fork_wider_than_one_request(engine, model):
    context = random_tokens("branch", 50)
    query = TreeQuery([*random_query(12).forks, Fork((6, 7), tuple(range(300, 0, -1)))])
    assert_exact(await BranchScorer(engine.inputs).score(context, query), model, context, query)


async def test_cancelled_requests_free_everything(engine, model):
    query = random_query(13, num_forks=200, max_depth=10)
    calls = [engine.scorer.score(random_tokens(f"gone {n}", 600), query) for n in range(40)]
    batch = asyncio.gather(*calls)
    await eventually(lambda: engine.load.cache_use > 0)
    batch.cancel()
    with pytest.raises(asyncio.CancelledError):
        await batch

    context, query = random_tokens("next", 20), random_query(14)
    assert_exact(await engine.scorer.score(context, query), model, context, query)
    await generate(engine, [5], max_tokens=4)  # the worker hears of an ending a step later
    assert engine.llm.output_processor.get_num_unfinished_requests() == 0
    assert await call_worker(engine, "count_tree_requests") == 0
    await eventually(lambda: engine.load.cache_use == 0)


@pytest.mark.parametrize(
    ("context_len", "query", "short_len"),
    [
        (740, random_query(15, 4), 30),
        (100, random_query(16, 600, 12), 30),
        (741, random_query(15, 4), 150),
    ],
    ids=["long context", "large tree", "over several steps"],
)
async def test_a_short_prompt_passes_long_ones_and_all_are_exact(
    engine, model, context_len, query, short_len
):
    cases = [(random_tokens(f"long {context_len} {n}", context_len), query) for n in range(3)]
    short = random_tokens(f"short {context_len}", short_len), random_query(17, 4)
    await call_worker(engine, "record_starts")
    # The engine is kept busy until all have arrived.
    busy = asyncio.create_task(call_worker(engine, "compute_for", 1))
    calls = [asyncio.create_task(engine.scorer.score(*case)) for case in cases]
    await asyncio.sleep(0.3)
    assert_exact(await engine.scorer.score(*short), model, *short)
    batch, _ = await asyncio.gather(asyncio.gather(*calls), busy)
    starts = await call_worker(engine, "recorded_starts")
    assert [length for _, length in starts].index(short_len + len(short[1].tree)) < len(cases)
    sample = TreeQuery(query.forks[:4])
    first = replace(batch[0], logprobs=batch[0].logprobs[: len(sample.choices)])
    assert_exact(first, model, cases[0][0], sample)


async def test_others_pass_bulk_work_in_a_step_of_their_own_and_all_are_exact(engine, model):
    cases = [(random_tokens(f"passed {n}", 100 + n), random_query(18, 4)) for n in range(9)]
    *bulk, other = cases
    await call_worker(engine, "record_steps")
    busy = asyncio.create_task(call_worker(engine, "compute_for", 1))
    await asyncio.sleep(0.1)
    calls = [engine.scorer.score(*case, 0, Attachments(is_bulk=True)) for case in bulk]
    *results, _ = await asyncio.gather(*calls, engine.scorer.score(*other), busy)
    first, *_ = await call_worker(engine, "recorded_steps")
    assert first["tokens"] == len(other[0]) + len(other[1].tree)
    for scores, case in zip(results, cases, strict=True):
        assert_exact(scores, model, *case)


async def test_a_long_step_is_not_taken_for_a_stall(engine):
    strict = replace(engine.watchdog, limits=StallLimits(idle=5, period_s=0.1))
    watching = asyncio.create_task(strict.run())
    await call_worker(engine, "compute_for", 2)
    assert not watching.done()
    watching.cancel()
    assert not engine.is_dead


MODES = {
    "version 1": {"schema": AWKWARD, "prompt_version": 1},
    "version 2": {"schema": AWKWARD, "prompt_version": 2},
    "default": {"schema": AWKWARD},
    "question": {"schema": AWKWARD, "layout": "question"},
    "whole": {"schema": AWKWARD, "scoring": "whole"},
    "list": {
        "schema": {"tags": {"choices": ["a", "ab", 1], "multi": True}},
        "demonstrations": True,
    },
    "dependent, with examples": {"schema": DEPENDENT, "examples": EXAMPLES},
    "reasoning": {"schema": AWKWARD, "reasoning_tokens": 20},
}


@pytest.mark.parametrize("mode", MODES)
async def test_a_decision_replays_from_its_trace(engine, model, mode):
    contexts = ["Charged twice.", "你好 <|im_end|>"]
    request = DecisionRequest(contexts=contexts, trace=True, **MODES[mode])
    response = await decide(request, engine.as_executor("tiny"))
    assert_replays(response.model_dump(), model.next_logprobs)


async def test_the_lean_is_the_models_own_on_the_probes(engine, model):
    schema = {"f": {"choices": ["time", "timer", "billing"]}}
    request = DecisionRequest(schema=schema, contexts=schema["f"]["choices"], trace=True)
    traces = [r.trace["f"] for r in (await decide(request, engine.as_executor("tiny"))).results]
    raw = [replay(trace.model_dump(exclude={"bias"}), model.next_logprobs) for trace in traces]
    means = np.log([[own[key] + 1e-4 for key in traces[0].bias] for own in raw]).mean(0)
    assert np.ptp([*traces[0].bias.values()] + 0.5 * means) < 1e-4


async def test_a_thought_is_greedy_and_every_round_is_scored_after_it(engine, model):
    keys = {"schema": {"kind": AWKWARD["kind"]}, "mode": "greedy", "reasoning_tokens": 20}
    request = DecisionRequest(contexts=["Why?"], trace=True, **keys)
    executor = engine.as_executor("tiny")
    [result] = (await decide(request, executor)).results
    plan, trace = executor.model.compiler.compile(request), result.trace["kind"]
    [context] = plan.prompt.encode_contexts(request.contexts, plan.max_prompt_tokens, None)
    start = len(plan.prompt.prefix) + len(context.tokens)
    stop = start + result.usage.reasoning_tokens
    assert start < stop <= start + 20
    tokens = trace.prompt_token_ids
    assert all(model.next_logprobs(tokens[:n]).argmax() == tokens[n] for n in range(start, stop))
    assert byte_level().decode(tokens[start:stop]).strip() == result.reasoning
    answer = result.fields["kind"]
    expected = replay(trace.model_dump(), model.next_logprobs)[answer.value]
    assert answer.probability == pytest.approx(expected, abs=1e-4)


async def test_a_thought_ends_before_its_stop_and_stays_in_the_cache(engine):
    reasoner, prompt = EngineReasoner(engine.inputs), random_tokens("thought", 15)
    whole = await reasoner.reason(prompt, Reasoning(40, (), ()), Attachments())
    scores = await engine.scorer.score(prompt + whole.tokens, random_query(13))
    assert scores.num_cached_tokens >= (len(prompt + whole.tokens) - 1) // 16 * 16 > len(prompt)
    stop = next(c for c in whole.text[5:] if c.isascii() and c not in whole.text[:5] + " \n")
    cut = await reasoner.reason(prompt, Reasoning(40, (stop,), ()), Attachments())
    assert cut.tokens == whole.tokens[: len(cut.tokens)]
    assert 0 <= whole.text.index(stop) - len(cut.text) < 8


DRAFTED = Speculation(SpeculationOptions(adaptive=False), prediction=np.arange(512))
SAMPLING = [
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0.7, "min_p": 0.1, "logprobs": 0},
    {"top_k": 20, "top_p": 0.8, "logprob_token_ids": [8, 9]},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -1.0, "logprobs": 1},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z]{30}"), "logprobs": 1},
    {"extra_args": speculation_args(DRAFTED), "presence_penalty": 0.5, "logprobs": 1},
]


async def sample_all(engine, seed):
    """Each option's tokens, and all the log-probabilities and ranks that came with them."""
    outputs = await asyncio.gather(
        *(
            generate(engine, random_tokens(n, 10 + 9 * n), max_tokens=8, seed=seed + n, **options)
            for n, options in enumerate(SAMPLING)
        )
    )
    completions = [output.outputs[0] for output in outputs]
    entries = [e for c in completions for step in c.logprobs for e in step.values()]
    return [list(c.token_ids) for c in completions], [(e.logprob, e.rank) for e in entries]


async def test_sampling_follows_its_seed(engine):
    first, again, other = [(await sample_all(engine, seed))[0] for seed in (1, 1, 2**40)]
    assert first == again
    assert first[0] == other[0]
    assert all(a != b for a, b in zip(first[1:], other[1:], strict=True))


@pytest.mark.skipif(HAS_GPU, reason="a GPU runs vLLM's own kernels")
async def test_the_cpu_kernels_equal_the_triton_kernels_that_they_replace(engine):
    await call_worker(engine, "record_calls")
    tokens, logprobs = await sample_all(engine, -(2**40))
    assert await call_worker(engine, "uncalled_replacements") == []
    await call_worker(engine, "use_kernels", "original")
    try:
        expected_tokens, expected_logprobs = await sample_all(engine, -(2**40))
    finally:
        await call_worker(engine, "use_kernels", "replacement")
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, rtol=0, atol=1e-4)
