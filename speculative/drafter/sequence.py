from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from speculative.draft import Distribution
from speculative.draft_request import DraftRequest
from speculative.protocol import Alternative, Offer, SequenceState
from tokentree.tree import Ints, count_shared

_NUM_CANDIDATES = 16
# An alternative that is less likely is not worth a row.
_MIN_CHANCE = 0.005
_MAX_BLIND_FORKS = 4


@dataclass(eq=False, slots=True)
class DraftBranch:
    """One guess at how a sequence goes on."""

    sequence: "OpenSequence"
    tokens: list[int] = field(default_factory=list)
    num_computed: int = 0
    """How many tokens of the text, and then of its own, are in the model's cache."""
    rank: int = 0
    """Above 0, its next token is not the sampled one, but that many down among the others."""
    candidates: Ints | None = None
    """For each of its last tokens a row: that token, and then the likeliest others."""
    chances: NDArray[np.float32] | None = None
    """That the target takes each candidate. With a distribution, what it was sampled with."""

    @property
    def length(self) -> int:
        """With the text."""
        return len(self.sequence.text) + len(self.tokens)

    @property
    def uncomputed(self) -> list[int]:
        text, start = self.sequence.text, self.num_computed
        return text[start:] + self.tokens[max(0, start - len(text)) :]

    def extend(self, candidates: Ints, chances: NDArray[np.float32]) -> None:
        """The model has computed all but the last of these tokens."""
        num_kept = len(self.tokens)
        self.tokens += candidates[:, 0].tolist()
        self.num_computed, self.rank = self.length - 1, 0
        if num_kept and self.candidates is not None and self.chances is not None:
            candidates = np.concatenate([self.candidates[-num_kept:], candidates])
            chances = np.concatenate([self.chances[-num_kept:], chances])
        self.candidates, self.chances = candidates, chances

    def rank_alternatives(self, end: int, count: int) -> list[Alternative]:
        """Those before depth `end` that the target is likeliest to take. They cost no pass."""
        if count <= 0 or self.candidates is None or self.chances is None:
            return []
        offset = len(self.chances) - len(self.tokens)
        first = max(0, -offset)
        rows = slice(first + offset, max(first, end) + offset)
        own, others = self.chances[rows, 0], self.chances[rows, 1:]
        reach = own.cumprod() / np.maximum(own, 1e-30)
        chances = (reach[:, None] * others).ravel()
        best = [i for i in (-chances).argsort()[:count].tolist() if chances[i] > _MIN_CHANCE]
        candidates, width = self.candidates[rows], others.shape[1]
        return [(first + i // width, int(candidates[i // width, 1 + i % width])) for i in best]


class OpenSequence:
    """A target's text, and the drafter's guesses at how it goes on."""

    def __init__(self, request: DraftRequest, runs_ahead: bool) -> None:
        self.id, self.request = request.sequence_id, request
        self.text: list[int] = request.text.tolist()
        self.state = SequenceState.UNREAD
        self.chain = DraftBranch(self)
        self.corrections: list[DraftBranch] = []
        """Branches that leave the chain at one token, which the target may put there."""
        self.num_verifying = 0
        self.num_candidates = _NUM_CANDIDATES if runs_ahead or request.paths > 1 else 0
        if request.with_distribution:
            # Tokens that tie with the k-th can be sampled too.
            self.num_candidates = 2 * request.sampling.top_k

    def commit(self, tokens: list[int]) -> None:
        """Keeps the branch that foresaw the most of them, rewound to where it went wrong."""
        chain = self.chain
        num_shared = count_shared(chain.tokens, tokens)
        for branch in self.corrections:
            if branch.tokens[: num_shared + 1] == tokens[: num_shared + 1] != tokens[:num_shared]:
                chain, num_shared = branch, count_shared(branch.tokens, tokens)
                break
        if num_shared == len(tokens):
            chain.tokens = chain.tokens[num_shared:]
        else:
            chain.tokens = []
            chain.num_computed = min(chain.num_computed, len(self.text) + num_shared)
        self.text += tokens
        self.chain, self.corrections = chain, []

    def rewind(self, num_computed: int) -> None:
        """Drops all guesses."""
        self.chain, self.corrections = DraftBranch(self, [], num_computed), []

    def fork(self, count: int) -> None:
        """Starts branches at the likeliest corrections of the draft that is being verified."""
        # Choosing among guesses by their outcome would bias rejection sampling.
        if count <= 0 or self.request.with_distribution:
            return
        chain, end = self.chain, self.num_verifying + 1
        # Where the chain has no guess yet at the target's own token, copies take its runners-up.
        num_blind = min(count // end, _MAX_BLIND_FORKS) if len(chain.tokens) == end - 1 else 0
        self.corrections = [
            DraftBranch(self, [*chain.tokens[:depth], token], len(self.text) + depth)
            for depth, token in chain.rank_alternatives(end, count - num_blind)
        ]
        self.corrections += [
            DraftBranch(self, list(chain.tokens), chain.num_computed, rank)
            for rank in range(1, 1 + num_blind)
        ]

    def make_offer(self) -> Offer:
        branches, request = [self.chain, *self.corrections], self.request
        if request.with_distribution:
            return self._offer_with_distribution()
        alternatives = None
        if request.paths > 1:
            # Twice as many, as the target can use only those beside the part that it takes.
            alternatives = [b.rank_alternatives(b.length, 2 * request.paths) for b in branches]
        return Offer(len(self.text), [branch.tokens for branch in branches], alternatives)

    def _offer_with_distribution(self) -> Offer:
        chain = self.chain
        if not chain.tokens or chain.candidates is None or chain.chances is None:
            return Offer(len(self.text), [])
        rows = slice(-len(chain.tokens), None)
        distribution = Distribution(chain.chances[rows], chain.candidates[rows])
        # Rejection sampling is exact only against the whole of a distribution.
        is_whole = distribution.probabilities.sum(1) > 1 - 1e-4
        depth = int(is_whole.cumprod().sum())
        return Offer(len(self.text), [chain.tokens[:depth]], None, distribution[:depth])
