"""Seeded mixes of trees, cached prefixes and streams, which an engine gets all at once."""

import asyncio
import random
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch

from speculative.options import SpeculationOptions
from speculative.target.sequence import Speculation
from tests.support.engines import call_worker, generate, random_query, random_tokens
from tests.support.models import last_logprobs, score_forks
from tests.support.rounding import assert_within_rounding
from tokentree.query import Fork, TreeQuery
from treepass.messages.payload import speculation_args

# With so few to choose from, a random draft is often right.
_STREAM_TOKENS = [5, 6]


@dataclass
class Decision:
    prefix: list[int]
    context: list[int]
    query: TreeQuery
    delay_s: float = 0

    def __str__(self):
        return f"{len(self.prefix)} + {len(self.context)} tokens and {len(self.query.tree)} rows"

    async def run(self, engine):
        await asyncio.sleep(self.delay_s)
        prompt = self.prefix + self.context
        return (await engine.scorer.score(prompt, self.query, len(self.prefix))).logprobs

    def replay(self, module):
        return score_forks(module, self.prefix + self.context, self.query)


@dataclass
class Stream:
    prompt: list[int]
    length: int
    depth: int
    seed: int

    def __str__(self):
        return f"a stream after {len(self.prompt)} tokens, with drafts of {self.depth}"

    async def run(self, engine):
        """Gives the log-probability of each token that it generates."""
        prediction = np.random.default_rng(self.seed).choice(_STREAM_TOKENS, 200)
        options = SpeculationOptions(max_depth=self.depth, adaptive=False)
        output = await generate(
            engine,
            self.prompt,
            max_tokens=self.length,
            seed=self.seed,
            logprobs=0,
            allowed_token_ids=_STREAM_TOKENS,
            extra_args=speculation_args(Speculation(options, prediction=prediction)),
        )
        [completion] = output.outputs
        self.tokens = list(completion.token_ids)
        assert len(self.tokens) == self.length
        return [step[t].logprob for t, step in zip(self.tokens, completion.logprobs, strict=True)]

    def replay(self, module):
        rows = last_logprobs(module, self.prompt + self.tokens[:-1], self.length)
        return rows[np.arange(self.length), self.tokens]


def draw_mix(seed, num_decisions=14):
    """Waves of requests. The first puts some of the prefixes in the cache."""
    rng = random.Random(seed)

    def draw_tokens(*lengths):
        return random_tokens(rng.random(), rng.randint(*lengths))

    def draw_query():
        num_forks, max_depth = rng.choice([(1, 5), (2, 1), (4, 4), (10, 8), (8, 40)])
        return random_query(rng.random(), num_forks, max_depth)

    prefixes = [[], draw_tokens(1, 40), draw_tokens(200, 330), draw_tokens(60, 330)]
    warming = [Decision(prefix, draw_tokens(1, 9), draw_query()) for prefix in prefixes[1:3]]
    decisions = [
        Decision(rng.choice(prefixes), draw_tokens(1, 70), draw_query(), rng.choice([0, 0, 0.05]))
        for _ in range(num_decisions)
    ]
    streams = [
        Stream(rng.choice(prefixes) + draw_tokens(1, 30), rng.randint(20, 60), depth, seed + depth)
        for depth in rng.sample(range(7), 3)
    ]
    return [warming, streams + decisions]


def draw_short_contexts(seed):
    """Their trees are several times as long, and one request is half as long as the others."""
    paths = [tuple(random_tokens(f"{seed} {n}", 53)) for n in range(6)]
    queries = [TreeQuery(Fork(path, (7, 8, 9)) for path in paths[:count]) for count in (3, 6)]
    contexts = [random_tokens(f"{seed} short {n}", 20 + 3 * n) for n in range(8)]
    return 2 * [[Decision([], own, queries[n > 0]) for n, own in enumerate(contexts)]]


def draw_long_branches(seed):
    """As a trained format's, with stems that some of them share."""
    stems = [(), (5,), (5, 6, 7), (5, 6, 7), (5, 6), ()]
    paths = [(*stem, *random_tokens(f"{seed} {n}", 180)) for n, stem in enumerate(stems)]
    return TreeQuery(Fork(path[:length], (7, 8, 9)) for path in paths for length in (9, None))


def draw_long_trees(seed):
    """After a short context, and after a long one beside a small tree. Then the same, cached."""
    query, small = draw_long_branches(seed), random_query(seed)
    short, long = random_tokens(f"{seed} a", 40), random_tokens(f"{seed} b", 600)
    return 2 * [
        [Decision([], short, query)],
        [Decision([], long, query), Decision([], short, small)],
    ]


def draw_even_streams(seed):
    """A wave for each depth of draft, as each has CUDA graphs of its own."""
    return [
        [Stream(random_tokens(f"{seed} {depth} {n}", 30), 24, depth, n) for n in range(3)]
        for depth in range(7)
    ]


async def assert_mixes_are_exact(engine, model, seeds, slack=1, more_waves=()):
    """Against `transformers`, to the rounding of the engine's type, times `slack`."""
    waves = [wave for seed in seeds for wave in draw_mix(seed)]
    waves += draw_short_contexts(seeds[0]) + draw_even_streams(seeds[0]) + [*more_waves]
    await call_worker(engine, "record_steps")
    requests, found = [], []
    for wave in waves:
        requests += wave
        found += await asyncio.gather(*(request.run(engine) for request in wave))

    steps = await call_worker(engine, "recorded_steps")
    assert any(step["hidden_keys"] and step["draft_tokens"] for step in steps)
    assert any(0 in step["hidden_keys"] and max(step["hidden_keys"]) for step in steps)

    exact = [request.replay(model.module) for request in requests]
    errors = [np.abs(ours - theirs) for ours, theirs in zip(found, exact, strict=True)]
    worst = max(range(len(requests)), key=lambda n: errors[n].max())
    print(f"The worst is request {worst}, {requests[worst]}:", errors[worst].round(2).tolist())
    found, exact = np.concatenate(found), np.concatenate(exact)
    if (dtype := engine.llm.model_config.dtype) == torch.float32:
        np.testing.assert_allclose(found, exact, rtol=0, atol=2e-4)
    else:
        narrow = deepcopy(model.module).to(dtype)
        rounded = np.concatenate([request.replay(narrow) for request in requests])
        assert_within_rounding(found, exact, rounded, slack)
