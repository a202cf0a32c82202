"""What a target and a drafter tell each other.

The drafter's state is only a cache. A draft names the text that it continues, and the target
checks every token, so a message that is lost, late or wrong costs only speed.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from speculative.draft import Distribution
from speculative.draft_request import DraftRequest

Alternative: TypeAlias = tuple[int, int]
"""A depth in a chain, and another token that may stand there."""


@dataclass(frozen=True)
class DrafterAddress:
    endpoint: str
    key: bytes = field(repr=False)
    """It travels only through Serve. The drafter reads nothing from a caller that lacks it."""
    runs_ahead: bool
    """Whether it has a device to itself, and so can draft while the target computes."""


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
