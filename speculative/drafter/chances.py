"""From a draft model's log-probabilities to the chances that the target takes each token.

The arrays are [branch, depth, candidate], and each sampled token is the first candidate.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speculative.draft_request import Sampling
from speculative.drafter.sequence import DraftBranch
from speculative.noise import gumbel_noise
from tokentree.tree import Ints


def extend_branches(
    branches: Sequence[DraftBranch], candidates: Ints, logprobs: NDArray[np.float32]
) -> None:
    requests = [branch.sequence.request for branch in branches]
    chances = np.ones_like(logprobs)
    if candidates.shape[2] > 1:
        samplings, starts = [r.sampling for r in requests], [b.length - 1 for b in branches]
        chances = estimate_chances(samplings, starts, candidates, logprobs)
        if exact := [index for index, r in enumerate(requests) if r.with_distribution]:
            chances[exact] = np.exp(_drop_repeats(candidates[exact], logprobs[exact]))
    for branch, own_candidates, own_chances in zip(branches, candidates, chances, strict=True):
        width = 1 + branch.sequence.num_candidates
        branch.extend(own_candidates[:, :width], own_chances[:, :width])


def estimate_chances(
    samplings: Sequence[Sampling],
    starts: Sequence[int],
    candidates: Ints,
    logprobs: NDArray[np.float32],
) -> NDArray[np.float32]:
    """`starts` has the position of the token that each branch's first guess follows."""
    scores = _drop_repeats(candidates, logprobs)
    if noisy := [index for index, sampling in enumerate(samplings) if sampling.temperature]:
        # The target adds the same noise, and takes the token that then scores best.
        seeds = np.array([samplings[index].seed for index in noisy])[:, None, None]
        positions = np.array(starts)[noisy, None] + np.arange(candidates.shape[1])
        scores[noisy] += gumbel_noise(seeds, positions[..., None], candidates[noisy])
    weights = np.exp(scores - scores.max(2, keepdims=True))
    return np.asarray(weights / weights.sum(2, keepdims=True))


def _drop_repeats(candidates: Ints, logprobs: NDArray[np.float32]) -> NDArray[np.float32]:
    """The sampled token is usually among the likeliest too."""
    logprobs = logprobs.copy()
    logprobs[..., 1:][candidates[..., 1:] == candidates[..., :1]] = -np.inf
    return logprobs
