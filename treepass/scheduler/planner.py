"""Decides, between two steps, who gets a draft and how deep, and fetches the drafts."""

from collections import defaultdict
from dataclasses import dataclass

from speculative import Draft
from speculative.acceptance import Acceptance
from speculative.pacer import Pace, Pacer
from treepass.relay import RelayLine
from treepass.scheduler.sequence import DraftedSequence

MAX_VERIFIED_ROWS = 256
"""In one step. Past about this, a forward pass is bound by arithmetic, and drafts are not free."""
_FIXED_DEADLINE_S = 2.0
# A drafter reads more than this in one of the target's steps, even on a CPU.
_READ_TOKENS_A_STEP = 64
_DRAFTER_PRIOR, _PREDICTION_PRIOR = 0.6, 0.8


@dataclass
class Round:
    """The drafts for the next step."""

    pace: Pace
    sequences: list[DraftedSequence]
    batch_size: int


class DraftPlanner:
    def __init__(self, max_depths: list[int], max_model_len: int, vocab_size: int) -> None:
        """`max_depths` is indexed by batch size."""
        self._max_depths, self._max_model_len = max_depths, max_model_len
        self._vocab_size = vocab_size
        self._pacers: dict[tuple[int, frozenset[RelayLine | None]], Pacer] = defaultdict(Pacer)
        self._drafters: dict[RelayLine, Acceptance] = defaultdict(lambda: Acceptance(64))
        self._lines: dict[str, RelayLine] = {}

    def plan(self, sequences: list[DraftedSequence], batch_size: int) -> Round | None:
        """One depth for all, as only batches of one width replay a full CUDA graph."""
        free = {line for line in set(map(self._line, sequences)) if not line or line.is_free()}
        if not (ready := [s for s in sequences if self._line(s) in free]):
            return None
        options = [sequence.speculation.options for sequence in ready]
        pacer = self._pacers[(batch_size - 1).bit_length(), frozenset(free)]
        depth = min(self._max_depths[batch_size], *(option.max_depth for option in options))
        if any(option.adaptive for option in options):
            rates = [*map(self._estimate, ready), *[0.0] * (batch_size - len(ready))]
            depth = pacer.choose(rates, depth)
        return Round(Pace(pacer, depth), ready, batch_size)

    def order(self, round_: Round) -> None:
        """Start the drafters' work. No step may be in flight."""
        requests = defaultdict(list)
        for sequence in round_.sequences:
            if line := self._line(sequence):
                width = round_.pace.depth + sequence.speculation.options.paths
                allow_tree = round_.batch_size * width <= MAX_VERIFIED_ROWS
                depth = self._depth(round_, sequence)
                requests[line].append(sequence.request_draft(depth, self._vocab_size, allow_tree))
        for line, batch in requests.items():
            line.send(batch)

    def collect(self, round_: Round) -> dict[str, Draft]:
        """By request id."""
        sequences, deadline_s = round_.sequences, self._choose_deadline(round_)
        drafts = {
            s.request.request_id: s.predict(self._depth(round_, s))
            for s in sequences
            if s.prediction
        }
        for line in filter(None, set(map(self._line, sequences))):
            drafts |= line.receive(deadline_s)
        for sequence in sequences:
            # Late, failed or empty, it was as useless as a wrong one.
            if not ((draft := drafts.get(sequence.request.request_id)) and len(draft.tree)):
                self.record(sequence, 0, 1)
        return drafts

    def record(self, sequence: DraftedSequence, num_accepted: int, depth: int) -> None:
        sequence.acceptance.record(num_accepted, depth)
        if line := self._line(sequence):
            self._drafters[line].record(num_accepted, depth)

    def _choose_deadline(self, round_: Round) -> float:
        """What the drafts could save, and the drafter's time to read new text: on a device that
        they share, going on meanwhile only slows both."""
        (pacer, depth), sequences = round_.pace, round_.sequences
        if not any(sequence.speculation.options.adaptive for sequence in sequences):
            return _FIXED_DEADLINE_S
        step_s = pacer.round_seconds(0) or 0
        reading_s = step_s * max(s.num_new_tokens for s in sequences) / _READ_TOKENS_A_STEP
        return depth * step_s + min(reading_s, _FIXED_DEADLINE_S)

    def _estimate(self, sequence: DraftedSequence) -> float:
        line = self._line(sequence)
        prior = self._drafters[line].estimate(_DRAFTER_PRIOR) if line else _PREDICTION_PRIOR
        return sequence.acceptance.estimate(prior)

    def _depth(self, round_: Round, sequence: DraftedSequence) -> int:
        return min(round_.pace.depth, sequence.count_room(self._max_model_len))

    def _line(self, sequence: DraftedSequence) -> RelayLine | None:
        if sequence.prediction or not (address := sequence.speculation.relay_address):
            return None
        if address not in self._lines:
            self._lines[address] = RelayLine(address)
        return self._lines[address]
