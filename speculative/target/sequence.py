from dataclasses import dataclass, replace

import numpy as np

from speculative.options import SpeculationOptions
from speculative.proposal import Proposal
from speculative.protocol import Commit, DraftRequest, Offer, SequenceState
from speculative.target.acceptance import Acceptance
from speculative.target.lookup import Lookup
from speculative.target.prediction import Prediction
from tokentree.tree import Ints

_PREDICTION_PRIOR = 0.8


@dataclass(frozen=True, eq=False)
class Speculation:
    """Where a generation's drafts may come from. A prediction replaces all other sources."""

    options: SpeculationOptions
    pool: str | None = None
    """The name under which the target was given its drafters."""
    prediction: Ints | None = None


class DraftedSequence:
    """All the speculation state of one generation."""

    def __init__(
        self, request: DraftRequest, speculation: Speculation, prompt_len: int, max_len: int
    ) -> None:
        self.id, self.request, self.options = request.sequence_id, request, speculation.options
        self.text: list[int] = request.text.tolist()
        self._prompt_len, self._max_len = prompt_len, max_len
        predicted = speculation.prediction
        self._prediction = None if predicted is None else Prediction(predicted)
        self.prediction_acceptance = Acceptance(_PREDICTION_PRIOR) if self._prediction else None
        self.pool = None if self._prediction else speculation.pool
        self._lookup = Lookup() if self.options.lookup and not self._prediction else None
        self.state = SequenceState.UNKNOWN
        """In its drafter."""
        self.offer: Offer | None = None
        self._num_sent = 0
        self.trial: tuple[Acceptance, int, float] | None = None
        """The source, depth and weight of the draft that its next tokens will judge."""

    @property
    def room(self) -> int:
        """The most draft tokens that the next step could keep, beside its own token."""
        return max(0, self._max_len - len(self.text) - 1)

    def extend(self, tokens: list[int]) -> None:
        """With what one step gave."""
        self.text += tokens
        if self.trial:
            (acceptance, depth, weight), self.trial = self.trial, None
            acceptance.record(len(tokens) - 1, depth, weight)

    def match(self) -> int:
        """The length of the match that a lookup would go by."""
        if self._lookup is None:
            return 0
        if len(self._lookup) < len(self.text):
            self._lookup.extend(self.text[len(self._lookup) :])
        return self._lookup.match_length

    def propose_locally(self, depth: int) -> Proposal:
        chain = []
        if self._prediction:
            chain = self._prediction.propose(self.text[self._prompt_len :], depth)
        elif self._lookup is not None and self.match():
            chain = self._lookup.propose(depth)
        return Proposal(len(self.text), chain)

    def open(self, reads_in_turn: bool) -> DraftRequest:
        self.state, self._num_sent = SequenceState.READING, len(self.text)
        return replace(
            self.request, text=np.array(self.text, np.int32), reads_in_turn=reads_in_turn
        )

    def commit(self, num_verifying: int) -> Commit:
        start, self._num_sent = self._num_sent, len(self.text)
        return Commit(self.id, start, self.text[start:], num_verifying)

    def take_offer(self, depth: int, num_rows: int) -> Proposal:
        """The rest of the first chain that foresaw how the text has gone on since."""
        proposal = Proposal(len(self.text), [])
        if not (offer := self.offer):
            return proposal
        outcome = self.text[offer.text_len :]
        start = len(outcome)
        index = next((i for i, chain in enumerate(offer.chains) if chain[:start] == outcome), None)
        if index is None:
            return proposal
        proposal.chain = offer.chains[index][start : start + depth]
        end = start + len(proposal.chain)
        if offer.alternatives:
            fitting = [(at - start, t) for at, t in offer.alternatives[index] if start <= at < end]
            proposal.alternatives = fitting[: min(self.request.paths - 1, num_rows - (end - start))]
        if offer.distribution and proposal.chain:
            proposal.distribution = offer.distribution[start:end]
        return proposal
