"""How to draft: whichever way, none included, is expected to yield the most tokens a second."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean, median_low
from typing import NamedTuple

_MIN_SAMPLES, _MAX_SAMPLES = 2, 12
# Until it is timed, a depth is taken to cost this much more than the one below it.
_HOPED_COST = 1.02
_MAX_TRIAL_ROUNDS = 8
# So often, the oldest time is dropped. It is measured again if it then looks promising.
_FORGET_ROUNDS = 256


class Pace(NamedTuple):
    """At one batch size, rounds with equal paces take about equally long."""

    depth: int = 0
    pools: frozenset[str] = frozenset()
    """The drafters that are asked."""


PLAIN = Pace()


class _Timing:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self.seconds = 0.0
        self.level = 1.0
        """The pacer's, at the last sample."""

    def record(self, seconds: float) -> None:
        self.samples.append(seconds)
        if len(self.samples) >= _MIN_SAMPLES:
            # One stall must not rule a pace out.
            limit = 1.5 * median_low(self.samples)
            self.seconds = fmean([min(sample, limit) for sample in self.samples])


class Pacer:
    """For batches of about one size. It times whole rounds, so it needs no model of their cost."""

    def __init__(self, batch_size: int = 1) -> None:
        # To try a drafter again, it must read every text of the batch.
        self._forget_rounds = _FORGET_ROUNDS * batch_size
        self._timings: dict[Pace, _Timing] = {}
        """The most recently timed comes last."""
        self._level = 1.0
        """Follows the time of whichever pace is in use. Longer texts slow all paces."""
        self._num_rounds = 0
        self._trial, self._trial_end = PLAIN, 0

    def record(self, pace: Pace, seconds: float) -> None:
        timing = self._timings[pace] = self._timings.pop(pace, _Timing())
        before, was_settled = timing.seconds, len(timing.samples) == _MAX_SAMPLES
        timing.record(seconds)
        if was_settled:
            self._level *= timing.seconds / before
        timing.level = self._level
        self._num_rounds += 1
        oldest = next(iter(self._timings))
        if self._num_rounds % self._forget_rounds == 0 and oldest != pace:
            del self._timings[oldest]

    def get_seconds(self, pace: Pace) -> float:
        """A plain round's time stands in for one that is not known, and 0 for that."""
        return self._estimate(pace) or self._estimate(PLAIN)

    def choose(self, yields: Mapping[Pace, float]) -> Pace:
        """`yields` has the tokens of a round at each pace, with shallower ones first."""
        if not (plain_s := self._estimate(PLAIN)):
            return PLAIN
        trial = self._trial
        if trial in yields and self._num_rounds < self._trial_end and not self._estimate(trial):
            return trial

        speeds, last_s = {}, dict[frozenset[str], float]()
        for pace, num_tokens in yields.items():
            hoped_s = last_s.get(pace.pools, plain_s) * _HOPED_COST
            last_s[pace.pools] = self._estimate(pace) or hoped_s
            speeds[pace] = num_tokens / last_s[pace.pools]
        best = max(speeds, key=speeds.__getitem__)
        if not self._estimate(best):
            # A shallower one is cheaper to try, and may rule out the rest.
            best = next(p for p in yields if p.pools == best.pools and not self._estimate(p))
            self._trial, self._trial_end = best, self._num_rounds + _MAX_TRIAL_ROUNDS
        return best

    def _estimate(self, pace: Pace) -> float:
        """Or 0. A time that is too low corrects itself, and one too high would never be retaken.
        So if rounds have become quicker since it was taken, it is lowered with them."""
        timing = self._timings.get(pace)
        return timing.seconds * min(1.0, self._level / timing.level) if timing else 0.0


class Stopwatch:
    """Tells pacers what their paces cost: the time from a step's start to the next one's."""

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
