"""The pacer and the acceptance rates, on a simulated clock."""

import random

import pytest

from speculative.target.acceptance import Acceptance
from speculative.target.pacer import PLAIN, Pace, Pacer, Stopwatch

MAX_DEPTH = 6
POOLS = frozenset({"draft"})


def list_yields(gains, pools=POOLS):
    return {PLAIN: 1} | {Pace(depth, pools): 1 + gain for depth, gain in enumerate(gains, 1)}


class Simulation:
    """A plain step takes one unit of time."""

    def __init__(self, steps_overlap):
        self.pacer, self.acceptance, self.rng = Pacer(), Acceptance(0.7), random.Random(0)
        self.stopwatch, self.step, self.now = Stopwatch(steps_overlap), 0, 0.0

    def speed(self, rate, draft_cost, num_rounds=3000):
        num_tokens, started = 0, self.now
        for _ in range(num_rounds):
            self.step += 1
            self.stopwatch.stop(self.now)
            gains = self.acceptance.estimate(MAX_DEPTH, self.step)
            pace = self.pacer.choose(list_yields(gains[1:]))
            self.stopwatch.start((self.pacer, pace), self.now)
            accepted = next((n for n in range(pace.depth) if self.rng.random() > rate), pace.depth)
            self.acceptance.record(accepted, pace.depth)
            self.now += (1 + pace.depth * draft_cost) * self.rng.uniform(0.97, 1.03)
            num_tokens += accepted + 1
        return num_tokens / (self.now - started)


@pytest.fixture(params=[False, True], ids=["cpu", "gpu"])
def simulation(request):
    return Simulation(request.param)


def best_speed(rate, draft_cost):
    depths = range(MAX_DEPTH + 1)
    return max(sum(rate**n for n in range(d + 1)) / (1 + d * draft_cost) for d in depths)


@pytest.mark.parametrize("draft_cost", [0.05, 0.3, 1.0])
@pytest.mark.parametrize("rate", [0.4, 0.75, 0.95])
def test_it_is_close_to_the_best_fixed_depth(simulation, rate, draft_cost):
    assert simulation.speed(rate, draft_cost) > 0.95 * best_speed(rate, draft_cost)


@pytest.mark.parametrize("draft_cost", [0.05, 0.3, 1.0])
def test_a_useless_drafter_costs_under_two_percent(simulation, draft_cost):
    assert simulation.speed(0, draft_cost) > 0.98


@pytest.mark.parametrize("bad_times", [(0, 0.1), (0.8, 1.0)], ids=["useless", "slow"])
def test_it_stops_drafting_and_starts_again(simulation, bad_times):
    simulation.speed(0.8, 0.1)
    assert simulation.speed(*bad_times) > 0.95
    assert simulation.speed(0.8, 0.1) > 0.85 * best_speed(0.8, 0.1)


def test_a_few_unlucky_drafts_do_not_rule_a_source_out():
    unlucky, poor = Acceptance(0.7), Acceptance(0.7)
    for acceptance, num_trials in ((unlucky, 10), (poor, 200)):
        for trial in range(num_trials):
            acceptance.record(trial % 2, 1)
    assert unlucky.estimate(1, 0)[1] > 0.6
    assert poor.estimate(1, 0)[1] == pytest.approx(0.5, abs=0.01)


def test_a_source_that_failed_is_hoped_for_later_in_a_larger_batch():
    gains = []
    for num_sequences in (1, 32):
        acceptance = Acceptance(0.7)
        for _ in range(20):
            acceptance.record(0, 1)
        gains.append(acceptance.estimate(1, 3000, num_sequences)[1])
    assert gains[0] > 0.7
    assert gains[1] < 0.15


def test_it_does_not_draft_before_it_has_timed_a_plain_step():
    assert Pacer().choose(list_yields([1, 2])) == PLAIN


def test_a_pace_that_was_timed_on_long_texts_is_not_ruled_out_for_short_ones():
    pacer = Pacer()
    for pace, seconds in 2 * [(Pace(1, POOLS), 2.6)] + 12 * [(PLAIN, 2)] + 12 * [(PLAIN, 1)]:
        pacer.record(pace, seconds)
    assert pacer.choose(list_yields([0.7])) == Pace(1, POOLS)


def test_it_takes_a_free_source_over_a_better_one_that_is_slow():
    pacer = Pacer()
    for pace, seconds in 2 * [(PLAIN, 1), (Pace(1), 1.05), (Pace(1, POOLS), 1.5)]:
        pacer.record(pace, seconds)
    assert pacer.choose(list_yields([0.8]) | {Pace(1): 1.5}) == Pace(1)
    assert pacer.choose(list_yields([0.8]) | {Pace(1): 1.1}) == Pace(1, POOLS)
