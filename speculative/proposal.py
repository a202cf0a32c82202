"""From what a draft model sampled to the draft that was asked for."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np

from speculative.draft import Distribution, Draft
from speculative.draft_request import DraftRequest
from speculative.noise import gumbel_noise
from tokentree.tree import Ints

_NUM_CANDIDATES = 16
_WHOLE_MASS = 1 - 1e-4


def count_logprobs(request: DraftRequest) -> int:
    """How many of each step's likeliest tokens `propose` needs."""
    if request.with_distribution:
        return 2 * request.sampling.top_k  # tokens that tie with the k-th can be sampled too
    return _NUM_CANDIDATES if request.paths > 1 else 0


def fit_vocabulary(tokens: np.ndarray, vocab_size: int) -> Ints:
    """Token 0 stands in for padding ids that only the other model has."""
    return np.where(tokens < vocab_size, tokens, 0).astype(np.int32)


def propose(
    request: DraftRequest, sampled: Sequence[int], steps: Sequence[Mapping[int, float]]
) -> Draft:
    """`steps` has the log-probabilities that each token was sampled by."""
    chain = fit_vocabulary(np.array(sampled), request.vocab_size).tolist()
    if request.with_distribution:
        return _with_distribution(request, chain, steps)
    alternatives = _rank_alternatives(request, sampled, steps)[: request.paths - 1]
    return Draft.of([chain, *([*chain[:depth], token] for depth, token in alternatives)])


def _with_distribution(
    request: DraftRequest, chain: list[int], steps: Sequence[Mapping[int, float]]
) -> Draft:
    # Rejection sampling is exact only against the whole of a distribution.
    steps = list(takewhile(lambda step: np.exp(list(step.values())).sum() > _WHOLE_MASS, steps))
    shape = len(steps), max(map(len, steps), default=0)
    token_ids, probabilities = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for row, step in enumerate(steps):
        token_ids[row, : len(step)] = list(step)
        probabilities[row, : len(step)] = np.exp(list(step.values()))
    distribution = Distribution(probabilities, fit_vocabulary(token_ids, request.vocab_size))
    return Draft.of([chain[: len(steps)]], distribution)


def _rank_alternatives(
    request: DraftRequest, sampled: Sequence[int], steps: Sequence[Mapping[int, float]]
) -> list[tuple[int, int]]:
    """The (depth, token) pairs beside the chain, those that the target is likeliest to take first.

    They cost the drafter no further pass.
    """
    chances: dict[tuple[int, int], float] = {}
    reach = 1.0
    for depth, step in enumerate(steps):
        tokens, scores = np.array(list(step)), np.array(list(step.values()))
        if request.sampling.temperature:
            scores += gumbel_noise(request.sampling.seed, len(request.text) - 1 + depth, tokens)
        shares = np.exp(scores - np.logaddexp.reduce(scores))
        chances |= {(depth, t): reach * s for t, s in zip(step, shares, strict=True) if s > 0}
        reach = chances.pop((depth, sampled[depth]), 0.0)
    fitting = (pair for pair in chances if pair[1] < request.vocab_size)
    return sorted(fitting, key=lambda pair: -chances[pair])
