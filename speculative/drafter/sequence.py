from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from speculative.drafter.chances import Guesses
from speculative.protocol import Alternative, Distribution, DraftRequest, Offer, SequenceState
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
    sources: list[tuple[Guesses, tuple[int, int]]] = field(default_factory=list)
    """For each of its last tokens, the guesses that it came from, and its place among them."""

    @property
    def length(self) -> int:
        """With the text."""
        return len(self.sequence.text) + len(self.tokens)

    @property
    def uncomputed(self) -> list[int]:
        text, start = self.sequence.text, self.num_computed
        return text[start:] + self.tokens[max(0, start - len(text)) :]

    def extend(self, tokens: list[int], guesses: Guesses, row: int) -> None:
        """The model has computed all but the last of these tokens."""
        self.sources = self.get_sources() + [(guesses, (row, n)) for n in range(len(tokens))]
        self.tokens += tokens
        self.num_computed, self.rank = self.length - 1, 0

    def get_sources(self) -> list[tuple[Guesses, tuple[int, int]]]:
        """Without those of tokens that have been committed or dropped since."""
        return self.sources[-len(self.tokens) :] if self.tokens else []

    def rank_alternatives(self, end: int, count: int) -> list[Alternative]:
        """Those before depth `end` that the target is likeliest to take. They cost no pass."""
        sources, reach = self.get_sources(), 1.0
        depths = range(len(self.tokens) - len(sources), end if count > 0 else 0)
        found: list[tuple[float, int, int]] = []
        for depth, (guesses, place) in zip(depths, sources, strict=False):
            own, *others = guesses.chances[place].tolist()
            found += [
                (-reach * chance, depth, int(guesses.candidates[place][rank]))
                for rank, chance in enumerate(others, 1)
                if reach * chance > _MIN_CHANCE
            ]
            reach *= own
        return [(depth, token) for _, depth, token in sorted(found)[:count]]


def extend_branches(
    branches: Sequence[DraftBranch], candidates: Ints, logprobs: NDArray[np.float32]
) -> Guesses:
    requests = [branch.sequence.request for branch in branches]
    guesses = Guesses(requests, [branch.length - 1 for branch in branches], candidates, logprobs)
    for row, tokens in enumerate(candidates[..., 0].tolist()):
        branches[row].extend(tokens, guesses, row)
    return guesses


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
        if not (sources := chain.get_sources()):
            return Offer(len(self.text), [])
        width = 1 + self.num_candidates
        distribution = Distribution(
            np.array([guesses.chances[place][:width] for guesses, place in sources]),
            np.array([guesses.candidates[place][:width] for guesses, place in sources]),
        )
        # Rejection sampling is exact only against the whole of a distribution.
        is_whole = distribution.probabilities.sum(1) > 1 - 1e-4
        depth = int(is_whole.cumprod().sum())
        return Offer(len(self.text), [chain.tokens[:depth]], None, distribution[:depth])
