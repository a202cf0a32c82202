"""Where one batch ends and the next begins."""

import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from treeserve_client.wire.limits import MAX_BODY_BYTES

Entry = TypeVar("Entry")

MAX_ENTRIES = 1024
# The rest of a body is for the schema, the examples and the profile.
MAX_BYTES = MAX_BODY_BYTES // 4
# So that a slow source gets its answers without filling a batch.
_MAX_READING_S = 1


class Cutter(Generic[Entry]):
    """Is given entries one at a time, and gives the batches that they complete."""

    def __init__(self, get_size: Callable[[], int]) -> None:
        """`get_size` says how many entries of a batch may need the model."""
        self._get_size = get_size
        self._batch: list[Entry] = []
        self._num_bytes = self._size = 0
        self._deadline = 0.0

    def add(self, entry: Entry, num_bytes: int, needs_model: bool = True) -> Iterator[list[Entry]]:
        if self._num_bytes + num_bytes > MAX_BYTES:
            yield from self.flush()
        if not self._batch:
            self._deadline = time.monotonic() + _MAX_READING_S
        self._batch.append(entry)
        self._num_bytes += num_bytes
        self._size += needs_model
        is_full = self._size >= self._get_size() or len(self._batch) == MAX_ENTRIES
        if is_full or time.monotonic() > self._deadline:
            yield from self.flush()

    def flush(self) -> Iterator[list[Entry]]:
        batch, self._batch, self._num_bytes, self._size = self._batch, [], 0, 0
        if batch:
            yield batch
