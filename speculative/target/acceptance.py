import math

# The prior counts for this many trials. A deeper token's prior is the rate of the one before it.
_PRIOR_WEIGHT, _DEEPER_PRIOR_WEIGHT = 2, 8
_MEMORY_TRIALS = 128
# With fewer trials, a source gets the benefit of the doubt, so that bad luck does not rule it out.
_SURE_TRIALS = 64
# Evidence also fades while there are no trials, so that a source that failed is tried again.
# A trial costs time for each sequence, so this is for each.
_MEMORY_STEPS = 768


class Acceptance:
    """How often a source's tokens are accepted at each depth, once those before them are.

    A token that was asked for and did not come counts as rejected.
    """

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits: list[float] = []
        self._trials: list[float] = []
        self._step = 0

    def record(self, num_accepted: int, depth: int, weight: float = 1.0) -> None:
        """A step's drafts should weigh 1 together, as a late reply fails them all at once."""
        kept = 1 - weight / _MEMORY_TRIALS
        for place in range(min(num_accepted + 1, depth)):
            if place == len(self._trials):
                self._hits.append(0.0)
                self._trials.append(0.0)
            self._hits[place] = kept * self._hits[place] + weight * (place < num_accepted)
            self._trials[place] = kept * self._trials[place] + weight

    def estimate(self, max_depth: int, step: int, num_sequences: int = 1) -> list[float]:
        """The tokens that a draft of each depth, from zero, is expected to add at this step."""
        kept = math.exp((self._step - step) / (_MEMORY_STEPS * num_sequences))
        self._step = step
        self._hits = [kept * hits for hits in self._hits]
        self._trials = [kept * trials for trials in self._trials]

        gains, reach, rate = [0.0], 1.0, self._prior
        doubt = max(0.0, (sum(self._trials[:1]) + _PRIOR_WEIGHT) ** -0.5 - _SURE_TRIALS**-0.5)
        for place in range(max_depth):
            if place < len(self._trials):
                weight = _DEEPER_PRIOR_WEIGHT if place else _PRIOR_WEIGHT
                rate = (self._hits[place] + weight * rate) / (self._trials[place] + weight)
            reach *= min(1.0, rate + doubt * math.sqrt(rate * (1 - rate)))
            gains.append(gains[-1] + reach)
        return gains
