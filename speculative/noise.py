"""The randomness of sampling, as a function of the seed and the position."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _rotate(words: np.ndarray, shift: int) -> np.ndarray:
    return np.asarray((words << shift) | (words >> (32 - shift)))


def gumbel_noise(seed: ArrayLike, position: ArrayLike, token_ids: ArrayLike) -> NDArray[np.float32]:
    """What vLLM adds to these tokens' logits: MurmurHash3 of all three, which are broadcast."""
    seed, hashes = np.asarray(seed, np.int64), np.zeros(1, np.uint32)
    for part in (seed, seed >> 32, position, token_ids):
        key = np.atleast_1d(part).astype(np.uint32)
        hashes = _rotate(hashes ^ _rotate(key * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    hashes ^= 16  # the length in bytes
    hashes = (hashes ^ hashes >> 16) * 0x85EBCA6B
    hashes = (hashes ^ hashes >> 13) * 0xC2B2AE35
    uniform = ((hashes ^ hashes >> 16) + 0.5) / 2**32
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float32)


def acceptance_draw(seed: int, position: int) -> float:
    """Uniform below 1, and independent of the Gumbel noise."""
    return np.random.default_rng([seed % 2**64, position]).random()


def independent_seed(seed: int) -> int:
    """For a drafter whose noise must not be the target's."""
    return int(np.random.default_rng(seed % 2**64).integers(2**63))
