from collections import deque
from statistics import median_low


class RecentTime:
    """The median of the last few, so that a stall or a compilation does not linger in it."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=5)
        self.seconds = 0.0

    def record(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.seconds = median_low(self._samples)
