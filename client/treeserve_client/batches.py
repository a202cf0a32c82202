"""Any number of contexts, in order, through requests that each take a few seconds."""

import asyncio
import hashlib
import json
import re
import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from contextlib import aclosing
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from anyio.from_thread import BlockingPortal

from treeserve_client.cutting import Cutter
from treeserve_client.repeats import ItemReply, Repeats, ReplySlot
from treewire import DecisionError, DecisionResponse, InvalidRequestError
from treewire.contexts import Context
from treewire.errors import BodyTooLargeError, DeadlineError
from treewire.response import Result

Item = TypeVar("Item")
ContextOrError: TypeAlias = Context | DecisionError
"""An error stands for a context that could not be read."""
Outcome: TypeAlias = Result | DecisionError
Send: TypeAlias = Callable[[list[Context]], Awaitable[DecisionResponse]]
"""Makes one request, with `on_error: item`."""
_Items: TypeAlias = (
    Iterable[tuple[Item, ContextOrError]] | AsyncIterable[tuple[Item, ContextOrError]]
)

_MAX_IN_FLIGHT = 4
_FIRST_SIZE = 8
# Long enough to fill a GPU, and short enough to show progress and to lose little to an interrupt.
_WANTED_SECONDS = 4


class _Entry(NamedTuple, Generic[Item]):
    item: Item
    source: ReplySlot | DecisionError
    context: Context | None = None
    """Only the first of identical contexts is sent."""


_Batch: TypeAlias = list[_Entry[Item]]


class _Run(Generic[Item]):
    """The batches of one run. They are settled in order, so a copy finds its slot filled."""

    def __init__(self, get_size: Callable[[], int]) -> None:
        self._cutter, self._repeats = Cutter[_Entry[Item]](get_size), Repeats()

    def cut(self, items: Iterable[tuple[Item, ContextOrError]]) -> Iterator[_Batch[Item]]:
        for item, context in items:
            yield from self._add(item, context)
        yield from self._cutter.flush()

    async def cut_async(self, items: _Items[Item]) -> AsyncGenerator[_Batch[Item]]:
        if isinstance(items, AsyncIterable):
            async for item, context in items:
                for batch in self._add(item, context):
                    yield batch
            items = []
        for batch in self.cut(items):
            yield batch

    def settle(self, batch: _Batch[Item], replies: list[ItemReply]) -> list[tuple[Item, Outcome]]:
        unread = iter(replies)
        return [(entry.item, self._find_outcome(entry, unread)) for entry in batch]

    def _add(self, item: Item, context: ContextOrError) -> Iterator[_Batch[Item]]:
        if isinstance(context, DecisionError):
            return self._cutter.add(_Entry(item, context), 0, needs_model=False)
        data = json.dumps(context).encode()
        digest = hashlib.sha256(data).digest()
        if slot := self._repeats.find(digest):
            # Its bytes count all the same, as its item may hold them.
            return self._cutter.add(_Entry(item, slot), len(data), needs_model=False)
        return self._cutter.add(_Entry(item, self._repeats.expect(digest), context), len(data))

    def _find_outcome(self, entry: _Entry[Item], unread: Iterator[ItemReply]) -> Outcome:
        if isinstance(entry.source, DecisionError):
            return entry.source
        if entry.context is None:
            reply = entry.source.read()
        else:
            self._repeats.fill(entry.source, reply := next(unread))
        if isinstance(reply, Result):
            return reply
        return DecisionError.of(reply.error.code, _drop_index(reply.error.message))


class Batcher:
    def __init__(self, send: Send, warn: Callable[[str], None]) -> None:
        """`warn` hears each of the server's warnings once."""
        self._send, self._warn, self._size = send, warn, _FIRST_SIZE
        self._warnings: set[str] = set()

    async def run(self, items: _Items[Item]) -> AsyncGenerator[list[tuple[Item, Outcome]]]:
        """Reads only a few batches ahead. Raises what is no fault of one context."""
        run = _Run[Item](lambda: self._size)
        sent: deque[tuple[_Batch[Item], asyncio.Task[list[ItemReply]]]] = deque()

        async def settle_first() -> list[tuple[Item, Outcome]]:
            batch, task = sent.popleft()
            return run.settle(batch, await task)

        try:
            async with aclosing(run.cut_async(items)) as batches:
                async for batch in batches:
                    sent.append((batch, asyncio.create_task(self._answer(batch))))
                    if len(sent) == _MAX_IN_FLIGHT:
                        yield await settle_first()
            while sent:
                yield await settle_first()
        finally:
            for _, task in sent:
                task.cancel()
            await asyncio.gather(*(task for _, task in sent), return_exceptions=True)

    def run_blocking(
        self, items: Iterable[tuple[Item, ContextOrError]], portal: BlockingPortal
    ) -> Generator[list[tuple[Item, Outcome]]]:
        """As `run`. Only the requests go to the portal's thread, as a cursor belongs to its own."""
        run = _Run[Item](lambda: self._size)
        sent: deque[tuple[_Batch[Item], Future[list[ItemReply]]]] = deque()

        def settle_first() -> list[tuple[Item, Outcome]]:
            replies = sent[0][1].result()  # still in `sent`, so that an interrupt cancels it
            return run.settle(sent.popleft()[0], replies)

        try:
            for batch in run.cut(items):
                sent.append((batch, portal.start_task_soon(self._answer, batch)))
                if len(sent) == _MAX_IN_FLIGHT:
                    yield settle_first()
            while sent:
                yield settle_first()
        finally:
            for _, future in sent:
                future.cancel()

    async def _answer(self, batch: _Batch[Item]) -> list[ItemReply]:
        contexts = [entry.context for entry in batch if entry.context is not None]
        return await self._decide(contexts) if contexts else []

    async def _decide(self, contexts: list[Context]) -> list[ItemReply]:
        started = time.monotonic()
        try:
            response = await self._send(contexts)
        except (InvalidRequestError, DeadlineError) as error:
            # The server's limits are its own, so smaller requests find them.
            if half := len(contexts) // 2:
                return await self._decide(contexts[:half]) + await self._decide(contexts[half:])
            if isinstance(error, BodyTooLargeError):
                return [error.to_response()]
            raise
        for warning in response.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._warn(warning)
        growth = min(4, _WANTED_SECONDS / (time.monotonic() - started))
        self._size = max(1, int(len(contexts) * growth))
        return response.results


def cut_batches(
    items: Iterable[tuple[Item, ContextOrError]], get_size: Callable[[], int]
) -> Iterator[list[tuple[Item, ContextOrError]]]:
    """With every copy of a context left in."""
    cutter = Cutter[tuple[Item, ContextOrError]](get_size)
    for item, context in items:
        yield from cutter.add((item, context), len(json.dumps(context, default=str)))
    yield from cutter.flush()


def _drop_index(message: str) -> str:
    """An index within a batch would mean nothing to the caller."""
    return re.sub(r"^contexts\[\d+\]", "the text", message)
