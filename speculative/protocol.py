"""What a target and a drafter tell each other.

The drafter's state is only a cache. A draft names the text that it continues, and the target
checks every token, so a message that is lost, late or wrong costs only speed.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokentree.tree import Ints

Alternative: TypeAlias = tuple[int, int]
"""A depth in a chain, and another token that may stand there."""


@dataclass(frozen=True)
class DrafterAddress:
    endpoint: str
    key: bytes = field(repr=False)
    """It travels only through Serve. The drafter reads nothing from a caller that lacks it."""
    runs_ahead: bool
    """Whether it has a device to itself, and so can draft while the target computes."""


@dataclass(frozen=True)
class Sampling:
    """Whoever samples with these, at one position, draws the same noise."""

    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None


@dataclass(frozen=True)
class Grammar:
    """In the terms of vLLM's structured outputs."""

    backend: str
    kind: str
    spec: str
    stop_tokens: frozenset[int]
    start: int
    """Where in the text it begins to apply."""


@dataclass(frozen=True)
class DraftRequest:
    """All that a drafter needs to open one sequence, so that any replica can take it over."""

    sequence_id: str
    text: Ints
    sampling: Sampling
    depth: int
    """The longest draft that the sequence takes."""
    vocab_size: int
    """The target's. It may be padded otherwise than the drafter's."""
    paths: int = 1
    with_distribution: bool = False
    cache_salt: str | None = None
    grammar: Grammar | None = None
    reads_in_turn: bool = False
    """Whether the text is read only while its target waits. Two models that compute on the same
    cores at once slow each other tenfold."""


class Commit(NamedTuple):
    """Tokens that the target has settled on. It asks for a draft of what follows them."""

    sequence_id: str
    start: int
    tokens: list[int]
    num_verifying: int
    """How many draft tokens the target is now checking, if the drafter runs ahead."""


@dataclass
class Round:
    """From the target."""

    number: int
    closed: list[str] = field(default_factory=list)
    opened: list[DraftRequest] = field(default_factory=list)
    commits: list[Commit] = field(default_factory=list)
    depth: int = 0
    budget_s: float = 0.0
    """The time that a drafter that runs ahead may take, if its reply is to come in time."""
    min_chance: float = 0.0
    """A draft ends once it is less likely than this to be accepted whole."""
    is_patient: bool = False
    """Whether the reply should wait until new texts have been read."""
    gives_turn: bool = False
    """Whether the target waits for one step of reading."""


class SequenceState(Enum):
    UNKNOWN = auto()
    """The drafter has no such sequence, or has missed some of its tokens."""
    UNREAD = auto()
    """Its text has found no room in the drafter's cache or window."""
    READING = auto()
    READY = auto()


@dataclass(frozen=True, eq=False)
class Distribution:
    """What each token of a chain was sampled from, a row for each."""

    probabilities: NDArray[np.float32]
    token_ids: Ints | None = None
    """The token of each probability; repeats add up. None if rows span the vocabulary."""

    def __getitem__(self, rows: slice) -> "Distribution":
        token_ids = None if self.token_ids is None else self.token_ids[rows]
        return Distribution(self.probabilities[rows], token_ids)


class Offer(NamedTuple):
    """Continuations of the text's first `text_len` tokens, the likeliest first."""

    text_len: int
    chains: list[list[int]]
    alternatives: list[list[Alternative]] | None = None
    """For each chain, the likeliest first."""
    distribution: Distribution | None = None
    """Of the only chain."""


@dataclass
class Reply:
    """From the drafter."""

    number: int
    """Of the last round that it has answered."""
    offers: dict[str, Offer] = field(default_factory=dict)
    states: dict[str, SequenceState] = field(default_factory=dict)
