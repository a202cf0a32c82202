from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treeserve_client.wire.contexts import Context, measure
from treeserve_client.wire.errors import InvalidRequestError, OverloadedError, UnavailableError

MAX_REQUESTS = 2048
"""However small they are. It is under Serve's own cap, past which requests queue unseen."""
_CHARACTERS_PER_TOKEN = 4
# Of a context that may hold an image, which has far fewer tokens than characters.
_MAX_SIZE = 2**14


def estimate_tokens(contexts: Iterable[Context]) -> int:
    sizes = (len(c) if isinstance(c, str) else min(measure(c), _MAX_SIZE) for c in contexts)
    return sum(sizes) // _CHARACTERS_PER_TOKEN


@dataclass
class Slot:
    """One request's place in the queue."""

    queue: "TokenQueue"
    num_tokens: int = 0

    def resize(self, num_tokens: int) -> None:
        """Raises `DecisionError` if the queue cannot grow that far."""
        if num_tokens > (limit := self.queue.max_tokens):
            raise InvalidRequestError(
                f"the request would score {num_tokens:,} tokens; the queue holds {limit:,}"
                " (max_queued_tokens). Send fewer contexts."
            )
        self.queue.add(num_tokens - self.num_tokens)
        self.num_tokens = num_tokens


class TokenQueue:
    """Counts the work that a router has accepted, and refuses what is too much."""

    def __init__(self, max_tokens: int, on_change: Callable[[int], None]) -> None:
        self.max_tokens, self._on_change = max_tokens, on_change
        self._num_tokens = self.num_requests = 0
        self.is_closed = False

    @contextmanager
    def enter(self, estimated_tokens: int) -> Iterator[Slot]:
        self.check_open()
        if self.num_requests >= MAX_REQUESTS:
            raise OverloadedError(f"{MAX_REQUESTS:,} requests are already queued; try again")
        slot = Slot(self)
        # An estimate must not shut a request out of an empty queue for good.
        slot.resize(min(estimated_tokens, self.max_tokens))
        self.num_requests += 1
        try:
            yield slot
        finally:
            self.num_requests -= 1
            slot.resize(0)

    def check_open(self) -> None:
        if self.is_closed:
            raise UnavailableError("the server is shutting down")

    def add(self, num_tokens: int) -> None:
        if self._num_tokens + num_tokens > self.max_tokens:
            raise OverloadedError(
                f"{self._num_tokens:,} tokens are queued, and {num_tokens:,} more would pass the"
                f" limit of {self.max_tokens:,} (max_queued_tokens); try again"
            )
        self._num_tokens += num_tokens
        self._on_change(self._num_tokens)
