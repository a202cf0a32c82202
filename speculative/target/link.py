import math
import time

import zmq

from speculative.protocol import DrafterAddress, Reply, Round, SequenceState
from speculative.sockets import connect, get_events
from speculative.target.sequence import DraftedSequence
from speculative.target.step_share import StepShare

# A reply may have been lost with a connection, so a late drafter is asked again.
_REMINDER_S = 1.0
# A step of reading is far shorter. A drafter that takes this long is late, and gets no more turns.
_MAX_TURN_S = 1.0


class DrafterLink:
    """A target's connection to one drafter. Only `wait` and `give_turn` block."""

    def __init__(self, address: DrafterAddress, is_on_cpu: bool) -> None:
        self.runs_ahead = address.runs_ahead
        self.shares_cores = is_on_cpu and not address.runs_ahead
        self._socket = connect(address)
        self.sequences: dict[str, DraftedSequence] = {}
        self.round = Round(1)
        """What is to be sent next."""
        self._num_answered = 0
        self._sent_at = self.last_up_at = time.monotonic()
        self.is_up = False
        self.is_late = False
        """It missed a deadline, and has not answered since."""
        self.step_share = StepShare()

    def open(self, sequence: DraftedSequence) -> None:
        self.sequences[sequence.id] = sequence
        self.round.opened.append(sequence.open(reads_in_turn=self.shares_cores))

    def release(self, sequence: DraftedSequence) -> None:
        if self.sequences.pop(sequence.id, None):
            self.round.opened = [r for r in self.round.opened if r.sequence_id != sequence.id]
            self.round.closed.append(sequence.id)
            sequence.state = SequenceState.UNKNOWN

    @property
    def slows_the_target(self) -> bool:
        states = (sequence.state for sequence in self.sequences.values())
        return not self.runs_ahead and SequenceState.READING in states

    def give_turn(self) -> None:
        """If the drafter has a text to read on the target's cores."""
        if self.shares_cores and self.slows_the_target and not self.is_late:
            max_wait_ms = next(iter(self.sequences.values())).options.max_wait_ms
            self.round.gives_turn = True
            self.send()
            self.wait(time.monotonic() + (max_wait_ms / 1000 if max_wait_ms else _MAX_TURN_S))

    def send(self) -> None:
        round_ = self.round
        has_news = round_.commits or round_.opened or round_.closed or round_.gives_turn
        is_reminder_due = self.is_late and time.monotonic() > self._sent_at + _REMINDER_S
        if not (has_news or is_reminder_due):
            return
        self.round, self._sent_at = Round(round_.number + 1), time.monotonic()
        try:
            self._socket.send_pyobj(round_, zmq.NOBLOCK)
        except zmq.Again:
            self._hang_up()

    def poll(self) -> None:
        while (events := get_events(self._socket)) & zmq.POLLIN:
            self._take(self._socket.recv_pyobj())
        if events & zmq.POLLOUT:
            self.is_up, self.last_up_at = True, time.monotonic()
        else:
            self._hang_up()

    def poll_at_step_end(self) -> None:
        self.poll()
        self.step_share.record(is_in_time=self._is_answered)

    def wait(self, deadline: float) -> None:
        """Until all rounds are answered, or the drafter is gone."""
        while self.is_up and not self._is_answered:
            left_s = max(0.0, deadline - time.monotonic())
            self._socket.poll(math.ceil(1000 * min(left_s, 0.1)))
            self.poll()
            if not left_s and self.is_up and not self._is_answered:
                self.is_late = True
                return

    def close(self) -> None:
        self._socket.close()

    @property
    def _is_answered(self) -> bool:
        return self._num_answered >= self.round.number - 1

    def _take(self, reply: Reply) -> None:
        self._num_answered = max(self._num_answered, reply.number)
        self.is_late = False
        for sequence_id, offer in reply.offers.items():
            if sequence := self.sequences.get(sequence_id):
                sequence.offer = offer
        for sequence_id, state in reply.states.items():
            if sequence := self.sequences.get(sequence_id):
                sequence.state = state
                if state is SequenceState.UNKNOWN:
                    del self.sequences[sequence_id]

    def _hang_up(self) -> None:
        """Its sequences are opened again, here or elsewhere."""
        for sequence in self.sequences.values():
            sequence.state = SequenceState.UNKNOWN
        self.sequences.clear()
        self.round = Round(self.round.number)
        self._num_answered = self.round.number - 1
        self.is_up = self.is_late = False
