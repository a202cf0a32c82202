"""Any number of texts, in order, through requests that each take a few seconds."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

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

_MAX_IN_FLIGHT = 4
_FIRST_SIZE, _MAX_SIZE = 8, 1024
_MAX_CHARACTERS = 2**20
# Long enough to fill a GPU, and short enough to show progress and to lose little to an interrupt.
_WANTED_SECONDS = 4


class Batcher:
    def __init__(self, send: Send, warn: Callable[[str], None]) -> None:
        """`warn` hears each of the server's warnings once."""
        self._send, self._warn, self._size = send, warn, _FIRST_SIZE
        self._warnings: set[str] = set()

    async def run(
        self, items: Iterable[tuple[Item, ContextOrError]]
    ) -> AsyncGenerator[list[tuple[Item, Outcome]]]:
        """Reads only a few batches ahead. Raises what is no fault of one text."""
        tasks: deque[asyncio.Task[list[tuple[Item, Outcome]]]] = deque()
        try:
            for batch in cut_batches(items, lambda: self._size):
                tasks.append(asyncio.create_task(self._answer(batch)))
                if len(tasks) == _MAX_IN_FLIGHT:
                    yield await tasks.popleft()
            while tasks:
                yield await tasks.popleft()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, batch: list[tuple[Item, ContextOrError]]) -> list[tuple[Item, Outcome]]:
        texts = [text for _, text in batch if not isinstance(text, DecisionError)]
        outcomes = iter(await self._decide(texts) if texts else [])
        return [
            (item, text if isinstance(text, DecisionError) else next(outcomes))
            for item, text in batch
        ]

    async def _decide(self, texts: list[Context]) -> list[Outcome]:
        started = time.monotonic()
        try:
            response = await self._send(texts)
        except (InvalidRequestError, DeadlineError) as error:
            # The server's limits are its own, so smaller requests find them.
            if half := len(texts) // 2:
                return await self._decide(texts[:half]) + await self._decide(texts[half:])
            if isinstance(error, BodyTooLargeError):
                return [error]
            raise
        for warning in response.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._warn(warning)
        growth = min(4, _WANTED_SECONDS / (time.monotonic() - started))
        self._size = min(_MAX_SIZE, max(1, int(len(texts) * growth)))
        return [
            result
            if isinstance(result, Result)
            else DecisionError.of(result.error.code, _drop_index(result.error.message))
            for result in response.results
        ]


def cut_batches(
    items: Iterable[tuple[Item, ContextOrError]], get_size: Callable[[], int]
) -> Iterator[list[tuple[Item, ContextOrError]]]:
    batch, num_characters = [], 0
    for item, text in items:
        batch.append((item, text))
        num_characters += len(str(text))
        if len(batch) >= get_size() or num_characters >= _MAX_CHARACTERS:
            yield batch
            batch, num_characters = [], 0
    if batch:
        yield batch


def _drop_index(message: str) -> str:
    """An index within a batch would mean nothing to the caller."""
    return re.sub(r"^contexts\[\d+\]", "the text", message)
