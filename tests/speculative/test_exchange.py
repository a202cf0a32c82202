"""The real planner and draft loop over real sockets, with known texts in place of both models."""

import math
import random
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest.mock import patch
from uuid import uuid4

import numpy as np
import pytest
import zmq

from speculative.drafter import loop as draft_loop
from speculative.options import SpeculationOptions
from speculative.protocol import DraftRequest, Round, Sampling, SequenceState
from speculative.sockets import connect
from speculative.target.planner import DraftPlanner
from speculative.target.sequence import DraftedSequence, Speculation
from tests.support.scripted import ScriptedModel, following, serving
from tests.support.servers import wait_for

TEXT = random.Random(0).choices(range(500), k=300)
PATIENT = SpeculationOptions(max_depth=4, adaptive=False, lookup=False, max_wait_ms=60_000)


class Target:
    def __init__(self, *addresses):
        self.planner = DraftPlanner(steps_overlap=True)
        self.links = [self.planner.pools["draft"].add(address) for address in addresses]
        wait_for(lambda: self.planner.pools["draft"].poll() or all(n.is_up for n in self.links))

    def add(self, options=PATIENT):
        request = DraftRequest(uuid4().hex, np.array(TEXT[:5]), Sampling(0, 0), 4, 512)
        sequence = DraftedSequence(request, Speculation(options, "draft"), 5, len(TEXT))
        self.planner.add(sequence)
        sequence.extend(TEXT[5:6])
        return sequence

    def step(self):
        """Gives each sequence's number of accepted tokens."""
        sequences, counts = list(self.planner.sequences.values()), []
        plan = self.planner.plan(sequences, len(sequences), 4, is_decode=True)
        proposals = self.planner.propose({s.id: plan.pace.depth for s in sequences})
        for sequence in sequences:
            rest = TEXT[len(sequence.text) :]
            chain = proposals[sequence.id].chain if sequence.id in proposals else []
            counts.append(max(n for n in range(len(chain) + 1) if chain[:n] == rest[:n]))
            sequence.extend(rest[: counts[-1] + 1])
        return counts


@pytest.fixture
def start():
    """Gives a drafter's model and its loop."""

    def start(mistakes=(), runs_ahead=False):
        model = ScriptedModel(following(TEXT, mistakes))
        return model, stack.enter_context(serving(model, runs_ahead))

    with ExitStack() as stack:
        yield start


def test_a_text_is_read_once_and_rewound_in_place(start):
    model, loop = start(mistakes={13})
    target = Target(loop.address)
    target.add()
    assert [target.step() for _ in range(3)] == [[4], [2], [4]]
    assert model.num_reads == 1
    # After a rejection, only the target's own token is new to the drafter.
    assert model.rollouts[2] == ([TEXT[13:14]], 4)


def test_all_of_a_targets_sequences_share_each_pass(start):
    model, loop = start()
    target = Target(loop.address)
    for _ in range(5):
        target.add()
    assert target.step() == [4] * 5
    assert [len(branches) for branches, _ in model.rollouts] == [5]


def test_many_targets_share_one_drafter(start):
    _, loop = start()
    targets = [Target(loop.address) for _ in range(3)]
    for target in targets:
        target.add()
    assert [target.step() for target in 2 * targets] == [[4]] * 6
    assert len(loop) == 3


def test_sequences_spread_over_drafters_and_are_closed(start):
    loops = [start()[1] for _ in range(2)]
    target = Target(*(loop.address for loop in loops))
    sequences = [target.add() for _ in range(4)]
    assert target.step() == [4] * 4
    assert list(map(len, loops)) == [2, 2]
    for sequence in sequences:
        target.planner.remove(sequence.id)
    target.step()
    wait_for(lambda: not any(loops))


def test_a_sequence_that_the_drafter_has_dropped_is_opened_again(start, monkeypatch):
    model, loop = start()
    target = Target(loop.address)
    target.add()
    assert target.step() == [4]
    with monkeypatch.context() as patch:
        patch.setattr(draft_loop, "_IDLE_S", 0)
        wait_for(lambda: not loop)
    assert [target.step() for _ in range(2)][-1] == [4]
    assert model.num_reads == 2


def test_a_drafter_that_runs_ahead_foresees_corrections_even_in_its_first_round(start):
    _, loop = start(mistakes={6, 9}, runs_ahead=True)
    target = Target(loop.address)
    target.add()
    assert [target.step() for _ in range(4)] == [[0], [2], [4], [4]]


def test_a_drafter_that_runs_ahead_is_given_less_time_while_its_replies_are_late(start):
    model, loop = start(runs_ahead=True)
    target, guess, may_guess = Target(loop.address), model.guess, threading.Event()
    [link], sequence = target.links, target.add(PATIENT.model_copy(update={"max_wait_ms": None}))
    wait_for(lambda: target.step() and sequence.state is SequenceState.READY)
    model.guess = lambda text: may_guess.wait() and guess(text)
    shares = [target.step() and link.step_share.value for _ in range(5)]
    may_guess.set()
    assert shares[-1] < shares[-2] < shares[-3]
    link.wait(math.inf)
    target.step()
    assert link.step_share.value > shares[-3]


def test_a_plain_step_that_is_taken_to_be_timed_leaves_the_drafter_in_use(start):
    _, loop = start()
    target = Target(loop.address)
    target.add(SpeculationOptions())
    assert target.step() == [0]
    assert target.add(SpeculationOptions()).state is SequenceState.READING


def test_one_bad_step_of_a_large_batch_counts_as_one_failure(start):
    _, loop = start(mistakes=range(300))
    target = Target(loop.address)
    for _ in range(32):
        target.add()
    assert target.step() == [0] * 32
    assert target.planner.pools["draft"].acceptance.estimate(1, 1)[1] > 0.4


def test_a_large_batch_without_drafts_is_not_searched_in_every_step():
    planner = DraftPlanner(steps_overlap=True)

    def add():
        request = DraftRequest(uuid4().hex, np.array(TEXT[:5]), Sampling(0, 0), 4, 512)
        sequence = DraftedSequence(request, Speculation(SpeculationOptions()), 5, len(TEXT))
        planner.add(sequence)
        return sequence

    def is_searched():
        with patch.object(first, "match", return_value=0) as match:
            planner.plan(list(planner.sequences.values()), len(planner.sequences), 4, True)
        return match.called

    first = add()
    assert [is_searched() for _ in range(3)] == [True] * 3
    for _ in range(7):
        add()
    assert [is_searched() for _ in range(4)] == [True, False, False, True]
    add()
    assert is_searched()


def test_a_caller_without_the_key_is_not_heard(start):
    _, loop = start()
    with connect(replace(loop.address, key=zmq.curve_keypair()[0])) as stranger:
        stranger.sndtimeo = 500
        request = DraftRequest("stranger", np.array(TEXT), Sampling(0), 4, 512)
        with suppress(zmq.Again):
            stranger.send_pyobj(Round(1, opened=[request]))
        target = Target(loop.address)
        own = target.add()
        assert target.step() == [4]
    assert [sequence.id for sequence in loop.sequences] == [own.id]
