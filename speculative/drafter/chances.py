"""From a draft model's log-probabilities to the chances that the target takes each token.

The arrays are [branch, depth, candidate], and each sampled token is the first candidate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from speculative.noise import gumbel_noise
from speculative.protocol import DraftRequest, Sampling
from tokentree.tree import Ints


@dataclass(eq=False)
class Guesses:
    """What one rollout gave. A reply needs only its tokens, so the chances are worked out later."""

    requests: Sequence[DraftRequest]
    starts: Sequence[int]
    candidates: Ints
    logprobs: NDArray[np.float32]

    @cached_property
    def chances(self) -> NDArray[np.float32]:
        """With a distribution, they are what each candidate was sampled with."""
        candidates, logprobs = self.candidates, self.logprobs
        samplings = [request.sampling for request in self.requests]
        chances = estimate_chances(samplings, self.starts, candidates, logprobs)
        if exact := [row for row, r in enumerate(self.requests) if r.with_distribution]:
            chances[exact] = np.exp(_drop_repeats(candidates[exact], logprobs[exact]))
        return chances


def estimate_chances(
    samplings: Sequence[Sampling],
    starts: Sequence[int],
    candidates: Ints,
    logprobs: NDArray[np.float32],
) -> NDArray[np.float32]:
    """`starts` has the position of the token that each branch's first guess follows.

    Only the differences between a token's `logprobs` count.
    """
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
