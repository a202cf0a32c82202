import time

_FIRST_TOKENS = 64
# With fewer, a CPU spends the step on reading the weights.
_MIN_TOKENS = 32


class StepTimer:
    """Finds how many tokens a step can take within its time, from how long the last ones took."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self.max_tokens = _FIRST_TOKENS
        self._num_tokens, self._started = 0, 0.0

    @property
    def half_step_tokens(self) -> int:
        return max(_MIN_TOKENS, self.max_tokens // 2)

    def start(self, num_tokens: int) -> None:
        self._num_tokens, self._started = num_tokens, time.monotonic()

    def stop(self) -> None:
        if self._num_tokens >= _MIN_TOKENS:
            fitting = self._num_tokens * self._step_s / (time.monotonic() - self._started)
            # With ranks of their own, a step's time shows only when the next but one is due.
            self.max_tokens = max(_MIN_TOKENS, min(int(fitting), 2 * self.max_tokens))
