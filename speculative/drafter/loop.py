"""Drafts for all sequences of all targets, in one batch."""

import pickle
import time
from dataclasses import dataclass, field

import zmq

from speculative.drafter.model import DraftModel
from speculative.drafter.rounds import RunAhead, draft_in_turn
from speculative.drafter.sequence import OpenSequence
from speculative.protocol import Commit, Reply, Round, SequenceState
from speculative.sockets import get_events, listen
from tokentree.log import logger

MAX_LAG = 32
"""A sequence with more tokens to catch up on is read again, like a prompt."""
# A sequence that is not asked for so long may belong to a target that has died.
_IDLE_S = 60.0


@dataclass
class _Target:
    peer: bytes
    reply: Reply = field(default_factory=lambda: Reply(0))
    round: Round | None = None
    """The latest that is not yet answered."""
    wanted: dict[str, OpenSequence] = field(default_factory=dict)
    gives_turn: bool = False


@dataclass
class _Entry:
    sequence: OpenSequence
    peer: bytes
    used_at: float
    told_state: SequenceState = SequenceState.READING


class DraftLoop:
    def __init__(self, model: DraftModel, host: str, runs_ahead: bool) -> None:
        self._model = model
        self.socket, self.address = listen(host, runs_ahead)
        self._entries: dict[str, _Entry] = {}
        self._unready: set[str] = set()
        self._targets: dict[bytes, _Target] = {}
        """Those that are owed a reply."""
        self._run_ahead = RunAhead(model)
        self._swept_at = time.monotonic()

    @property
    def sequences(self) -> list[OpenSequence]:
        """The one that was asked for longest ago comes first."""
        return [e.sequence for e in sorted(self._entries.values(), key=lambda e: e.used_at)]

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def has_turn(self) -> bool:
        """Whether a target waits for the model's next step of reading."""
        return any(target.gives_turn for target in self._targets.values())

    @property
    def may_read(self) -> bool:
        sequences = (self._entries[sequence_id].sequence for sequence_id in self._unready)
        reading = (s for s in sequences if s.state is SequenceState.READING)
        return bool(self._targets) or not all(s.request.reads_in_turn for s in reading)

    def serve(self) -> None:
        """Answers all that has arrived. A drafter that has fallen behind skips to the latest.

        The model is to take a step of reading between two calls, if it `may_read`.
        """
        for target in self._targets.values():
            target.gives_turn = False
        started = time.monotonic()
        try:
            while get_events(self.socket) & zmq.POLLIN:
                peer, message = self.socket.recv_multipart()
                self._take(self._get_target(peer), pickle.loads(message), started)
            self._read()
            due = [target for target in self._targets.values() if not _must_wait(target)]
            self._draft(due)
        except Exception:
            logger.exception("Drafting failed. The targets will open their sequences again.")
            due = list(self._targets.values())
            for sequence_id, entry in list(self._entries.items()):
                self._drop(sequence_id, entry.peer)
        for target in due:
            self._answer(target)
        self._run_ahead.end_round(time.monotonic() - started)
        if started > self._swept_at + _IDLE_S / 10:
            self._sweep(started)

    def _get_target(self, peer: bytes) -> _Target:
        return self._targets.get(peer) or self._targets.setdefault(peer, _Target(peer))

    def _take(self, target: _Target, round_: Round, now: float) -> None:
        target.reply.number = round_.number
        target.gives_turn |= round_.gives_turn
        for sequence_id in [*round_.closed, *(request.sequence_id for request in round_.opened)]:
            self._close(sequence_id)
            target.wanted.pop(sequence_id, None)
        for request in round_.opened:
            sequence = OpenSequence(request, self.address.runs_ahead)
            self._entries[sequence.id] = _Entry(sequence, target.peer, now)
            self._unready.add(sequence.id)
            target.reply.states.pop(sequence.id, None)
        for commit in round_.commits:
            target.round = round_
            self._commit(target, commit, now)

    def _commit(self, target: _Target, commit: Commit, now: float) -> None:
        entry = self._entries.get(commit.sequence_id)
        if not entry or len(entry.sequence.text) != commit.start:
            self._drop(commit.sequence_id, target.peer)
            return
        sequence, entry.used_at, entry.peer = entry.sequence, now, target.peer
        sequence.commit(commit.tokens)
        sequence.num_verifying = commit.num_verifying
        target.wanted[sequence.id] = sequence
        if sequence.state is SequenceState.READY:
            self._model.keep_chain(sequence)
        if sequence.state is not SequenceState.READY or _is_far_behind(sequence):
            self._unready.add(sequence.id)

    def _read(self) -> None:
        self._model.finish_reading()
        for entry in [self._entries[sequence_id] for sequence_id in self._unready]:
            sequence = entry.sequence
            if sequence.state is SequenceState.READY and _is_far_behind(sequence):
                self._model.forget(sequence)
            if sequence.state is SequenceState.UNREAD and len(sequence.text) < self._model.max_len:
                self._model.start_reading(sequence)
            if sequence.state is not entry.told_state:
                entry.told_state = sequence.state
                self._get_target(entry.peer).reply.states[sequence.id] = sequence.state
            if sequence.state is SequenceState.READY:
                self._unready.remove(sequence.id)

    def _draft(self, targets: list[_Target]) -> None:
        rounds = [target.round for target in targets if target.round]
        depths = {
            sequence: min(target.round.depth, sequence.request.depth)
            for target in targets
            for sequence in target.wanted.values()
            if target.round and sequence.state is SequenceState.READY
        }
        if not depths:
            return
        if self.address.runs_ahead:
            self._run_ahead.draft(depths, min(round_.budget_s for round_ in rounds))
        else:
            draft_in_turn(self._model, depths, min(round_.min_chance for round_ in rounds))

    def _answer(self, target: _Target) -> None:
        del self._targets[target.peer]
        target.reply.offers = {
            sequence.id: sequence.make_offer()
            for sequence in target.wanted.values()
            if sequence.state is SequenceState.READY
        }
        # A router's socket drops what it cannot deliver.
        self.socket.send_multipart([target.peer, pickle.dumps(target.reply)])

    def _sweep(self, now: float) -> None:
        self._swept_at = now
        for sequence_id, entry in list(self._entries.items()):
            if now > entry.used_at + _IDLE_S:
                self._drop(sequence_id, entry.peer)

    def _drop(self, sequence_id: str, peer: bytes) -> None:
        self._close(sequence_id)
        self._get_target(peer).reply.states[sequence_id] = SequenceState.UNKNOWN

    def _close(self, sequence_id: str) -> None:
        if entry := self._entries.pop(sequence_id, None):
            self._unready.discard(sequence_id)
            self._model.forget(entry.sequence)


def _is_far_behind(sequence: OpenSequence) -> bool:
    return len(sequence.text) - sequence.chain.num_computed > MAX_LAG


def _must_wait(target: _Target) -> bool:
    states = (sequence.state for sequence in target.wanted.values())
    is_patient = bool(target.round and target.round.is_patient)
    return target.gives_turn or (is_patient and SequenceState.READING in states)
