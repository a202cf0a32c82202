from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from speculative.protocol import Alternative, Distribution
from tokentree.tree import TokenTree


@dataclass
class Proposal:
    """One sequence's draft for one step: a chain, and single tokens that branch off it."""

    text_len: int
    chain: list[int]
    alternatives: Sequence[Alternative] = ()
    distribution: Distribution | None = None

    @cached_property
    def packed(self) -> tuple[TokenTree, list[list[int]]]:
        leaves = ((*self.chain[:depth], token) for depth, token in self.alternatives)
        return TokenTree.pack([tuple(self.chain), *leaves])

    # The device is idle while a step's drafts are made, so a chain is never packed into a tree.

    @property
    def tokens(self) -> list[int]:
        """One for each row."""
        return list(self.packed[0].tokens.tolist()) if self.alternatives else self.chain

    @property
    def path_rows(self) -> Sequence[Sequence[int]]:
        return self.packed[1] if self.alternatives else [range(len(self.chain))]
