"""The passes of one round, as the engine core sends them to the ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from speculative.protocol import Sampling
from tokentree.tree import Ints


class Pass(NamedTuple):
    """One decode step. A branch may have several rows, at consecutive positions."""

    branches: Ints
    positions: Ints
    tokens: Ints | None
    """None for those that the pass before has sampled."""
    states: Ints | None = None
    """[2, recurrent group, row]: the block of the state to start from, and one for the next."""


@dataclass
class BlockWork:
    """What is to be done to the cache before the first pass."""

    copies: list[tuple[int, int]] = field(default_factory=list)
    zeros: list[int] = field(default_factory=list)


@dataclass
class Rollout:
    block_work: BlockWork
    tables: dict[int, Ints]
    """For each group of attention layers, [branch, block]."""
    catching_up: list[Pass]
    sampled: list[Pass]
    """In each, the first rows are one for each branch."""
    samplings: list[Sampling]
    ranks: list[int]
    """Of each branch's first token."""
    vocab_size: int
    """The targets'. A drafter may have padding ids past it."""
    num_candidates: int
    with_distribution: bool
    """Otherwise, only the differences between the candidates' log-probabilities are right."""
    min_chance: float
    penalised: dict[int, list[int]]
    """The text of each branch that has a repetition penalty."""
    masks: dict[int, Ints]
    """A bit for each token that a branch's grammar allows. There is then only one pass."""


class RolloutResult(NamedTuple):
    candidates: Ints
    """[branch, depth, candidate]. The first is the sampled token, and the rest the likeliest."""
    logprobs: NDArray[np.float32]
    pass_s: float
