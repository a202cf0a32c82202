"""How deep to draft: whichever depth, zero included, has been yielding the most tokens a second."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

import numpy as np

# The share of the time that may be lost on depths that look slower, in case they no longer are.
_PROBE_SHARE = 0.02
# A round's time counts only after a round of the same depth, when the drafter has caught up.
_PROBE_ROUNDS = 2


@dataclass
class _Depth:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    tried_at: int = 0
    """The round in which it was last chosen; 0 for never."""


class Pacer:
    """For batches of about one size. It times whole rounds, so it needs no model of their cost."""

    def __init__(self) -> None:
        self._depths: dict[int, _Depth] = {}
        self._queue: list[int] = []
        self._round = 0
        self._credit_s = 0.0

    def record(self, depth: int, seconds: float) -> None:
        self._depths.setdefault(depth, _Depth()).seconds.append(seconds)

    def round_seconds(self, depth: int) -> float | None:
        samples = self._depths[depth].seconds if depth in self._depths else None
        return median_low(samples) if samples else None

    def choose(self, acceptances: Sequence[float], max_depth: int) -> int:
        """`acceptances` has each sequence's rate, and 0 for those that take no drafts."""
        plain_s = self.round_seconds(0)
        if plain_s is None:
            return 0
        self._round += 1
        if not self._queue:
            self._queue = self._plan(np.array(acceptances), max_depth, plain_s)
        depth = min(self._queue.pop(), max_depth)
        self._depths.setdefault(depth, _Depth()).tried_at = self._round
        return depth

    def _plan(self, acceptances: np.ndarray, max_depth: int, plain_s: float) -> list[int]:
        depths = np.arange(max_depth + 1)
        tokens = (acceptances[:, None] ** depths).sum(0).cumsum()
        # Untimed, a depth is taken to be no better than as many plain steps.
        seconds = np.array([self.round_seconds(d) or (d + 1) * plain_s for d in depths.tolist()])
        best = int(np.argmax(tokens / seconds))

        tried_at = [self._depths.get(depth, _Depth()).tried_at for depth in depths.tolist()]
        stalest = int(np.argmin(tried_at))
        # Bounded, so that one stall does not rule a depth out for good.
        probe_s = min(seconds[stalest], (stalest + 1) * seconds[best])
        loss_s = probe_s - tokens[stalest] * seconds[best] / tokens[best]
        cost_s = _PROBE_ROUNDS * max(loss_s, seconds[best] / 8)
        if not tried_at[stalest]:
            return [stalest] * _PROBE_ROUNDS
        self._credit_s += _PROBE_SHARE * seconds[best]
        if self._credit_s < cost_s:
            return [best]
        self._credit_s = 0.0
        return [stalest] * _PROBE_ROUNDS


class Pace(NamedTuple):
    """Rounds with equal paces take about equally long."""

    pacer: Pacer
    depth: int
