from types import SimpleNamespace

import pytest

from treepass.scheduler.step_timer import StepTimer


@pytest.mark.parametrize(("tokens_per_s", "expected"), [(8, 32), (100, 200), (1000, 2000)])
def test_steps_settle_at_what_fits_their_time(monkeypatch, tokens_per_s, expected):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("treepass.scheduler.step_timer.time", clock)
    timer = StepTimer(2)
    for _ in range(8):
        # A decode between two prefills says nothing of their speed.
        for num_tokens, seconds in [(timer.max_tokens, timer.max_tokens / tokens_per_s), (1, 1)]:
            timer.start(num_tokens)
            clock.now += seconds
            timer.stop()
    assert timer.max_tokens == pytest.approx(expected, abs=1)
