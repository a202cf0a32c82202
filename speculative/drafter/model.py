from collections.abc import Sequence
from typing import Protocol

from speculative.drafter.sequence import DraftBranch, OpenSequence


class DraftModel(Protocol):
    """A model with a cache, as the draft loop needs it. It sets each sequence's `state`."""

    max_len: int

    @property
    def pass_s(self) -> float:
        """How long its passes have been taking."""

    def count_free_rows(self, sequences: Sequence[OpenSequence]) -> int:
        """How many rows of such texts a pass can take without becoming much slower."""

    def start_reading(self, sequence: OpenSequence) -> None:
        """Does nothing if the text finds no room."""

    def finish_reading(self) -> None:
        """Makes the sequences ready whose texts have been read since the last call."""

    def roll_out(self, branches: Sequence[DraftBranch], depth: int, min_chance: float) -> None:
        """Extends each branch by `depth` tokens, or by fewer once none is likely to be accepted."""

    def keep_chain(self, sequence: OpenSequence) -> None:
        """After a commit, frees all that lies outside the chain's computed tokens."""

    def forget(self, sequence: OpenSequence) -> None:
        """Frees all of it."""
