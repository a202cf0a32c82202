"""Tells pacers what their depths cost."""

from speculative.pacer import Pace


class Stopwatch:
    """Times a step from the end of the one before, so only in a steady run of one pace."""

    def __init__(self) -> None:
        self._last_pace: Pace | None = None
        self._last_end = 0.0
        self._has_launched = False

    def launch(self) -> None:
        self._has_launched = True

    def finish(self, pace: Pace | None, now: float) -> None:
        """`pace` is None for a step that tells nothing of any depth."""
        # With none launched after it, an overlapped step may have been done all along.
        if pace and pace == self._last_pace and self._has_launched:
            pace.pacer.record(pace.depth, now - self._last_end)
        self._last_pace, self._last_end, self._has_launched = pace, now, False
