"""Tells pacers what their paces cost."""

from collections import deque

from speculative.target.pacer import Pace, Pacer


class Stopwatch:
    """Times a step from its start to the start of the next."""

    def __init__(self, steps_overlap: bool) -> None:
        self._steps_overlap = steps_overlap
        self._steps: deque[tuple[Pacer, Pace] | None] = deque([None, None], maxlen=2)
        self._started = 0.0

    def stop(self, now: float) -> None:
        """As a step is about to start that follows the last one without a pause."""
        before, last = self._steps
        if not (before and last):
            return
        pacer, pace = last
        # Where steps overlap, most of that time is the step before. Elsewhere, only a drafter
        # that has had to catch up makes a step unlike the others.
        if before == last if self._steps_overlap else before[1].pools >= pace.pools:
            pacer.record(pace, now - self._started)

    def start(self, step: tuple[Pacer, Pace] | None, now: float) -> None:
        """`step` is None if it tells nothing of any pace."""
        self._steps.append(step)
        self._started = now
