import math

# The prior counts for this many trials.
_PRIOR_WEIGHT = 2
_MEMORY_TRIALS = 128
# Evidence also fades while there are no trials, so that a source that failed is tried again.
_MEMORY_STEPS = 512


class Acceptance:
    """How often a source's tokens are accepted at each depth, once those before them are.

    A token that was asked for and did not come counts as rejected.
    """

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits: list[float] = []
        self._trials: list[float] = []
        self._step = 0

    def record(self, num_accepted: int, depth: int) -> None:
        kept = 1 - 1 / _MEMORY_TRIALS
        for place in range(min(num_accepted + 1, depth)):
            if place == len(self._trials):
                self._hits.append(0.0)
                self._trials.append(0.0)
            self._hits[place] = kept * self._hits[place] + (place < num_accepted)
            self._trials[place] = kept * self._trials[place] + 1

    def estimate(self, max_depth: int, step: int) -> list[float]:
        """The tokens that a draft of each depth, from zero, is expected to add at this step."""
        kept = math.exp((self._step - step) / _MEMORY_STEPS)
        self._step = step
        self._hits = [kept * hits for hits in self._hits]
        self._trials = [kept * trials for trials in self._trials]

        gains, reach, rate = [0.0], 1.0, self._prior
        for place in range(max_depth):
            if place < len(self._trials):
                rate = (self._hits[place] + _PRIOR_WEIGHT * rate) / (
                    self._trials[place] + _PRIOR_WEIGHT
                )
            reach *= rate
            gains.append(gains[-1] + reach)
        return gains
