from dataclasses import dataclass

# The prior counts for this many tokens.
_PRIOR_WEIGHT = 4


@dataclass
class Acceptance:
    """A running estimate of how often a draft token is accepted, once those before it are."""

    memory_rounds: int
    _hits: float = 0.0
    _trials: float = 0.0

    def record(self, num_accepted: int, depth: int) -> None:
        kept = 1 - 1 / self.memory_rounds
        self._hits = kept * self._hits + num_accepted
        self._trials = kept * self._trials + min(num_accepted + 1, depth)

    def estimate(self, prior: float) -> float:
        return (self._hits + _PRIOR_WEIGHT * prior) / (self._trials + _PRIOR_WEIGHT)
