from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from speculative.draft import Distribution, Draft
from speculative.protocol import Alternative


@dataclass
class Proposal:
    """One sequence's draft for one step: a chain, and single tokens that branch off it."""

    text_len: int
    chain: list[int]
    alternatives: Sequence[Alternative] = ()
    distribution: Distribution | None = None

    @cached_property
    def draft(self) -> Draft:
        leaves = ([*self.chain[:depth], token] for depth, token in self.alternatives)
        return Draft.of([self.chain, *leaves])

    # The device is idle while a step's drafts are made, so a chain is never packed into a tree.

    @property
    def tokens(self) -> list[int]:
        """One for each row."""
        return list(self.draft.tree.tokens.tolist()) if self.alternatives else self.chain

    @property
    def path_rows(self) -> Sequence[Sequence[int]]:
        return self.draft.path_rows if self.alternatives else [range(len(self.chain))]
