"""Seeded chi-square tests that verification keeps the target's distribution."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from speculative.noise import acceptance_draw, gumbel_noise, independent_seed
from speculative.proposal import Proposal
from speculative.protocol import Distribution
from speculative.validation import accept
from treepass.worker.sampling import steer_by_rejection

TOKENS = np.arange(4)
NUM_TRIALS = 2000
# A row for each previous token.
TARGET = np.array([np.roll([0.1, 0.5, 0.3, 0.1], n) for n in range(4)])
DRAFTER = np.array([np.roll([0.4, 0.3, 0.1, 0.2], n) for n in range(4)])


def sample(probabilities, seed, position):
    with np.errstate(divide="ignore"):
        return int(np.argmax(np.log(probabilities) + gumbel_noise(seed, position, TOKENS)))


def assert_fit(counts, probabilities, is_fair):
    p_value = chisquare(counts, NUM_TRIALS * probabilities).pvalue
    assert p_value > 0.01 if is_fair else p_value < 1e-6


def resample_from_the_target(logits, tokens, distribution, seed, positions):
    """The classic mistake: after a rejection, it does not take the draft's distribution away."""
    steered = steer_by_rejection(logits, tokens, distribution, seed, positions)
    is_accepted = steered[np.arange(len(tokens)), tokens] == 0
    return torch.where(is_accepted[:, None], steered, logits)


@pytest.mark.parametrize("steer", [steer_by_rejection, resample_from_the_target])
@pytest.mark.parametrize("top_k", [None, 2], ids=["dense", "top_k"])
def test_rejection_sampling(steer, top_k):
    token_ids = np.argsort(-DRAFTER[0])[:top_k] if top_k else TOKENS
    drafter = np.where(np.isin(TOKENS, token_ids), DRAFTER[0], 0) / DRAFTER[0, token_ids].sum()
    distribution = Distribution(
        np.tile(drafter[token_ids], (NUM_TRIALS, 1)).astype(np.float32),
        np.tile(token_ids, (NUM_TRIALS, 1)) if top_k else None,
    )
    positions = range(NUM_TRIALS)
    drafted = np.array([sample(drafter, independent_seed(5), n) for n in positions])
    logits = torch.tensor(TARGET[0], dtype=torch.float32).log().repeat(NUM_TRIALS, 1)
    steered = steer(logits, drafted, distribution, 5, positions).exp().numpy()
    chosen = np.array([sample(steered[n], 5, n) for n in positions])
    assert_fit(np.bincount(chosen), TARGET[0], is_fair=steer is steer_by_rejection)
    if steer is steer_by_rejection:
        overlap = np.minimum(TARGET[0], drafter).sum()
        assert np.mean(chosen == drafted) == pytest.approx(overlap, abs=0.03)


def walk_a_tree(seed, leniency):
    """Two tokens. With `leniency`, the verifier sometimes takes the draft's word."""
    text = [0]
    while len(text) < 3:
        chain = [text[-1]]
        for depth in range(2):
            chain.append(sample(DRAFTER[chain[-1]], seed, len(text) - 1 + depth))
        others = [(depth, (token + 1) % 4) for depth, token in enumerate(chain[1:])]
        tree, path_rows = Proposal(len(text), chain[1:], others).packed
        rows = [(text[-1], -1), *zip(tree.tokens, tree.depths, strict=True)]
        choices = [sample(TARGET[token], seed, len(text) + depth) for token, depth in rows]
        if acceptance_draw(seed, len(text)) < leniency:
            choices[0] = chain[1]
        paths = [[tree.tokens[row] for row in path] for path in path_rows]
        chosen = [[choices[row + 1] for row in (-1, *path)] for path in path_rows]
        text += accept(paths, chosen)[1]
    return tuple(text[1:3])


@pytest.mark.parametrize("leniency", [0, 0.5])
def test_tree_walking(leniency):
    counts = Counter(walk_a_tree(seed, leniency) for seed in range(NUM_TRIALS))
    joint = (TARGET[0][:, None] * TARGET).flatten()
    assert_fit([counts[pair] for pair in product(TOKENS, TOKENS)], joint, is_fair=not leniency)
