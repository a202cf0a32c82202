"""A drafter with a device of its own, where there is no second device.

It runs the real draft loop in a process of its own. In place of a model it is told the target's
texts, errs as a real drafter did, and takes as long as a real drafter took.
"""

import multiprocessing
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from typing import NamedTuple, Self

import numpy as np
import zmq
from numpy.typing import NDArray

from benchmarks.hit_rates import HitRates
from speculative.drafter.chances import Guesses
from speculative.drafter.loop import DraftLoop
from speculative.drafter.sequence import DraftBranch, OpenSequence
from speculative.protocol import DrafterAddress, SequenceState

_MAX_LEN = 16384


class Costs(NamedTuple):
    """Of a real drafter, in seconds."""

    rollout: float
    rollout_row: float
    pass_: float
    pass_row: float
    commit: float
    free_rows: int


class _RecordedGuesses(Guesses):
    @cached_property
    def chances(self) -> NDArray[np.float32]:
        """The estimate is made only for its time, as the records are of texts without noise."""
        _ = Guesses.chances.func(self)
        return np.exp(self.logprobs)


class ModelledDrafts:
    max_len, pass_s = _MAX_LEN, 0.0

    def __init__(self, costs: Costs, hit_rates: HitRates) -> None:
        self._costs, self._hit_rates = costs, hit_rates
        self._random = np.random.default_rng(0)

    def reveal(self, texts: Sequence[Sequence[int]]) -> None:
        """A seed, modulo their number, names one of the `texts`. All branches get the same guess
        at a position, as only one that has been right so far can be used."""
        rates, length = self._hit_rates, max(map(len, texts))
        truth = np.array([[*text, *[0] * (length - len(text))] for text in texts], np.int32)
        rows = self._random.choice(len(rates.ranks), truth.shape, p=rates.weights)
        distances = np.arange(rates.chances.shape[1]) - rates.ranks[rows][..., None]
        self._candidates = (truth[..., None] ^ distances % 64).astype(np.int32)
        self._logprobs = np.log(rates.chances[rows])

    def count_free_rows(self, _sequences: Sequence[OpenSequence]) -> int:
        return self._costs.free_rows

    def start_reading(self, sequence: OpenSequence) -> None:
        """At once, as a real drafter reads a prompt sooner than its target does."""
        sequence.rewind(len(sequence.text) - 1)
        sequence.state = SequenceState.READY

    def finish_reading(self) -> None:
        pass

    def roll_out(self, branches: Sequence[DraftBranch], depth: int, _min_chance: float) -> None:
        started, costs, num_rows = time.perf_counter(), self._costs, len(branches)
        seeds = np.array([[branch.sequence.request.sampling.seed] for branch in branches])
        positions = np.array([[branch.length] for branch in branches]) + np.arange(depth)
        places = seeds % len(self._logprobs), positions % self._logprobs.shape[1]
        candidates = self._candidates[places]
        candidates[:, 0, 0] = candidates[range(num_rows), 0, [branch.rank for branch in branches]]
        requests = [branch.sequence.request for branch in branches]
        starts = [branch.length - 1 for branch in branches]
        guesses = _RecordedGuesses(requests, starts, candidates, self._logprobs[places])
        for row, tokens in enumerate(candidates[..., 0].tolist()):
            branches[row].extend(tokens, guesses, row)
        self.pass_s = costs.pass_ + num_rows * costs.pass_row
        _spin_until(started + costs.rollout + num_rows * costs.rollout_row + depth * self.pass_s)

    def keep_chain(self, _sequence: OpenSequence) -> None:
        _spin_until(time.perf_counter() + self._costs.commit)

    def forget(self, sequence: OpenSequence) -> None:
        sequence.state = SequenceState.UNREAD


@dataclass(frozen=True)
class StandIn:
    address: DrafterAddress
    _pipe: Connection

    @classmethod
    def start(cls, costs: Costs, hit_rates: HitRates, stack: ExitStack) -> Self:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(ModelledDrafts(costs, hit_rates), theirs))
        process.start()
        stack.callback(process.kill)
        return cls(ours.recv(), ours)

    def reveal(self, texts: Sequence[Sequence[int]]) -> None:
        self._pipe.send(texts)
        self._pipe.recv()


def _serve(model: ModelledDrafts, pipe: Connection) -> None:
    loop, poller = DraftLoop(model, "127.0.0.1", runs_ahead=True), zmq.Poller()
    poller.register(loop.socket, zmq.POLLIN)
    poller.register(pipe.fileno(), zmq.POLLIN)
    pipe.send(loop.address)
    while True:
        if pipe.fileno() in dict(poller.poll()):
            model.reveal(pipe.recv())
            pipe.send(None)
        loop.serve()


def _spin_until(end: float) -> None:
    """A sleep would overshoot by a good part of a pass."""
    while time.perf_counter() < end:
        pass
