"""The pacer, on a simulated clock."""

import random

import pytest
from speculative.acceptance import Acceptance
from speculative.pacer import Pacer

MAX_DEPTH = 6


class Simulation:
    """A plain step takes one unit of time."""

    def __init__(self):
        self.pacer, self.acceptance, self.rng = Pacer(), Acceptance(32), random.Random(0)
        self.last_depth = None

    def speed(self, rate, draft_cost, num_rounds=3000):
        num_tokens = elapsed = 0
        for _ in range(num_rounds):
            depth = self.pacer.choose([self.acceptance.estimate(0.6)], MAX_DEPTH)
            seconds = (1 + depth * draft_cost) * self.rng.uniform(0.97, 1.03)
            accepted = next((n for n in range(depth) if self.rng.random() > rate), depth)
            if depth:
                self.acceptance.record(accepted, depth)
            if depth == self.last_depth:
                self.pacer.record(depth, seconds)
            self.last_depth = depth
            num_tokens, elapsed = num_tokens + accepted + 1, elapsed + seconds
        return num_tokens / elapsed


def best_speed(rate, draft_cost):
    depths = range(MAX_DEPTH + 1)
    return max(sum(rate**n for n in range(d + 1)) / (1 + d * draft_cost) for d in depths)


@pytest.mark.parametrize("draft_cost", [0.05, 0.3, 1.0])
@pytest.mark.parametrize("rate", [0, 0.4, 0.75, 0.95])
def test_it_is_close_to_the_best_fixed_depth(rate, draft_cost):
    assert Simulation().speed(rate, draft_cost) > 0.94 * best_speed(rate, draft_cost)


@pytest.mark.parametrize("bad_times", [(0, 0.1), (0.8, 1.0)], ids=["useless", "slow"])
def test_it_stops_drafting_and_starts_again(bad_times):
    simulation = Simulation()
    simulation.speed(0.8, 0.1)
    assert simulation.speed(*bad_times) > 0.95
    assert simulation.speed(0.8, 0.1) > 0.85 * best_speed(0.8, 0.1)


def test_it_does_not_draft_before_it_has_timed_a_plain_step():
    assert Pacer().choose([1.0], MAX_DEPTH) == 0
