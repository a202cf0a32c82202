"""How to draft: whichever way, none included, is expected to yield the most tokens a second."""

from collections import deque
from collections.abc import Mapping, Sequence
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


class Pacer:
    """For batches of about one size. It times whole rounds, so it needs no model of their cost."""

    def __init__(self, batch_size: int = 1) -> None:
        # To try a drafter again, it must read every text of the batch.
        self._forget_rounds = _FORGET_ROUNDS * batch_size.bit_length()
        self._samples: dict[Pace, deque[float]] = {}
        """The most recently timed comes last."""
        self._seconds: dict[Pace, float] = {}
        self._num_rounds = 0
        self._trial, self._trial_end = PLAIN, 0

    def record(self, pace: Pace, seconds: float) -> None:
        samples = self._samples.pop(pace, None) or deque(maxlen=_MAX_SAMPLES)
        samples.append(seconds)
        self._samples[pace] = samples
        if len(samples) >= _MIN_SAMPLES:
            # One stall must not rule a pace out.
            limit = 1.5 * median_low(samples)
            self._seconds[pace] = fmean([min(sample, limit) for sample in samples])
        self._num_rounds += 1
        oldest = next(iter(self._samples))
        if self._num_rounds % self._forget_rounds == 0 and oldest != pace:
            del self._samples[oldest]
            self._seconds.pop(oldest, None)

    def get_seconds(self, pace: Pace) -> float:
        """A plain round's time stands in for one that is not known, and 0 for that."""
        return self._seconds.get(pace) or self._seconds.get(PLAIN, 0.0)

    def choose(self, tokens: Mapping[frozenset[str], Sequence[float]]) -> Pace:
        """`tokens` has, for each choice of drafters, what a round would yield at each depth."""
        if PLAIN not in self._seconds:
            return PLAIN
        trial = self._trial
        is_on_trial = trial not in self._seconds and self._num_rounds < self._trial_end
        if is_on_trial and trial.depth < len(tokens.get(trial.pools, ())):
            return trial

        best, best_speed = PLAIN, 0.0
        for pools, yields in tokens.items():
            seconds = self._seconds[PLAIN]
            for depth, num_tokens in enumerate(yields):
                pace = Pace(depth, pools) if depth else PLAIN
                seconds = self._seconds.get(pace) or seconds * _HOPED_COST
                if num_tokens / seconds > best_speed:
                    best, best_speed = pace, num_tokens / seconds
        if best not in self._seconds:
            # A shallower one is cheaper to try, and may rule out the rest.
            shallower = (Pace(depth, best.pools) for depth in range(1, best.depth + 1))
            best = next(pace for pace in shallower if pace not in self._seconds)
            self._trial, self._trial_end = best, self._num_rounds + _MAX_TRIAL_ROUNDS
        return best
