_LEAST, _FIRST = 0.6, 0.9
# These balance where about one reply in twenty is late.
_IF_LATE, _IF_IN_TIME = 0.96, 1.002


class StepShare:
    """How much of a target's step a drafter that runs ahead may use. The rest is for the way of
    the messages, and for jitter."""

    def __init__(self) -> None:
        self.value = self._usual = _FIRST
        self._was_late = False

    def record(self, is_in_time: bool) -> None:
        """One stall makes many replies late, so only the first of them has a lasting effect."""
        if is_in_time:
            self.value = self._usual = min(1.0, _IF_IN_TIME * self._usual)
        else:
            self.value = max(_LEAST, _IF_LATE * self.value)
            if not self._was_late:
                self._usual = self.value
        self._was_late = not is_in_time
