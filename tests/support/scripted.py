"""The real draft loop on a real socket, with a function in place of the model."""

import threading
from contextlib import contextmanager

import numpy as np

from speculative.drafter.loop import DraftLoop
from speculative.drafter.sequence import extend_branches
from speculative.protocol import SequenceState


class ScriptedModel:
    """`guess` gives the candidates for a text's next token, the likeliest first."""

    max_len, pass_s = 4096, 0.0

    def __init__(self, guess):
        self.guess, self.is_reading_held = guess, False
        self.reading, self.num_reads, self.rollouts = [], 0, []

    def count_free_rows(self, _sequences):
        return 16

    def start_reading(self, sequence):
        sequence.state = SequenceState.READING
        self.reading.append(sequence)
        self.num_reads += 1

    def finish_reading(self):
        while self.reading and not self.is_reading_held:
            sequence = self.reading.pop()
            sequence.rewind(len(sequence.text) - 1)
            sequence.state = SequenceState.READY

    def roll_out(self, branches, depth, _min_chance):
        self.rollouts.append(([branch.uncomputed for branch in branches], depth))
        for _ in range(depth):
            guesses = [self.guess(branch.sequence.text + branch.tokens) for branch in branches]
            guesses = [np.roll(own, -b.rank) for own, b in zip(guesses, branches, strict=True)]
            candidates = np.array(guesses, np.int32)[:, None]
            logprobs = -np.arange(candidates.shape[2], dtype=np.float32) + 0 * candidates
            extend_branches(branches, candidates, logprobs.astype(np.float32))

    def keep_chain(self, _sequence):
        pass

    def forget(self, sequence):
        self.reading = [other for other in self.reading if other is not sequence]
        sequence.state = SequenceState.UNREAD


@contextmanager
def serving(model, runs_ahead=False):
    """Gives the loop, which runs in a thread."""
    loop, is_over = DraftLoop(model, "127.0.0.1", runs_ahead), threading.Event()

    def run():
        while not is_over.is_set():
            loop.socket.poll(2)
            loop.serve()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        is_over.set()
        thread.join()
        loop.socket.close()


def following(text, mistakes=()):
    """Guesses `text`. At the positions in `mistakes`, the right token is its second choice."""

    def guess(start):
        right = text[len(start)] if len(start) < len(text) else 0
        return [right ^ 1, right] if len(start) in mistakes else [right, right ^ 1]

    return guess
