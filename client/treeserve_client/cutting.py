"""Cuts a run's contexts into batches, and finds each one's outcome. Repeats are sent only once."""

import hashlib
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from treeserve_client.repeats import ItemReply, Repeats, ReplySlot
from treeserve_client.wire.contexts import Context
from treeserve_client.wire.errors import DecisionError, ErrorResponse
from treeserve_client.wire.limits import MAX_BODY_BYTES
from treeserve_client.wire.response import Result

Item = TypeVar("Item")
ContextOrError: TypeAlias = Context | DecisionError
"""An error stands for a context that could not be read."""
Outcome: TypeAlias = Result | DecisionError
Items: TypeAlias = (
    Iterable[tuple[Item, ContextOrError]] | AsyncIterable[tuple[Item, ContextOrError]]
)

MAX_ENTRIES = 1024
# The rest of a body is for the schema, the examples and the profile.
MAX_BYTES = MAX_BODY_BYTES // 4
# So that a slow source gets its answers without filling a batch.
_MAX_READING_S = 1


class _Entry(NamedTuple, Generic[Item]):
    item: Item
    source: ReplySlot | DecisionError
    context: Context | None = None
    """Only the first of identical contexts is sent."""


Batch: TypeAlias = list[_Entry[Item]]


class Run(Generic[Item]):
    """The batches of one run. They are settled in order, so a copy finds its slot filled."""

    def __init__(
        self, get_size: Callable[[], int], measure: Callable[[Item], int] | None = None
    ) -> None:
        """`get_size` says how many entries of a batch may need the model."""
        self._get_size, self._measure, self._repeats = get_size, measure, Repeats()
        self._batch: Batch[Item] = []
        self._num_bytes = self._size = 0
        self._deadline = 0.0

    def cut(self, items: Iterable[tuple[Item, ContextOrError]]) -> Iterator[Batch[Item]]:
        for item, context in items:
            yield from self._add(item, context)
        yield from self._flush()

    async def cut_async(self, items: Items[Item]) -> AsyncGenerator[Batch[Item]]:
        if isinstance(items, AsyncIterable):
            async for item, context in items:
                for batch in self._add(item, context):
                    yield batch
            items = []
        for batch in self.cut(items):
            yield batch

    def settle(self, batch: Batch[Item], replies: list[ItemReply]) -> list[tuple[Item, Outcome]]:
        unread = iter(replies)
        return [(entry.item, self._find_outcome(entry, unread)) for entry in batch]

    def _add(self, item: Item, context: ContextOrError) -> Iterator[Batch[Item]]:
        num_bytes = self._measure(item) if self._measure else 0
        if isinstance(context, DecisionError):
            return self._append(_Entry(item, context), num_bytes)
        data = json.dumps(context).encode()
        digest, num_bytes = hashlib.sha256(data).digest(), num_bytes + len(data)
        if slot := self._repeats.find(digest):
            # Its bytes count all the same, as its item may hold them.
            return self._append(_Entry(item, slot), num_bytes)
        return self._append(_Entry(item, self._repeats.expect(digest), context), num_bytes)

    def _append(self, entry: _Entry[Item], num_bytes: int) -> Iterator[Batch[Item]]:
        if self._num_bytes + num_bytes > MAX_BYTES:
            yield from self._flush()
        if not self._batch:
            self._deadline = time.monotonic() + _MAX_READING_S
        self._batch.append(entry)
        self._num_bytes += num_bytes
        self._size += entry.context is not None
        is_full = self._size >= self._get_size() or len(self._batch) == MAX_ENTRIES
        if is_full or time.monotonic() > self._deadline:
            yield from self._flush()

    def _flush(self) -> Iterator[Batch[Item]]:
        batch, self._batch, self._num_bytes, self._size = self._batch, [], 0, 0
        if batch:
            yield batch

    def _find_outcome(self, entry: _Entry[Item], unread: Iterator[ItemReply]) -> Outcome:
        if isinstance(entry.source, DecisionError):
            return entry.source
        if entry.context is None:
            reply = entry.source.read()
        else:
            self._repeats.fill(entry.source, reply := next(unread))
        return reply if isinstance(reply, Result) else to_error(reply)


def to_error(reply: ErrorResponse) -> DecisionError:
    # An index within a batch would mean nothing to the caller.
    message = re.sub(r"^contexts\[\d+\]", "the text", reply.error.message)
    return DecisionError.of(reply.error.code, message)
