"""Any number of contexts, in order, through requests that each take a few seconds."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any

from anyio.from_thread import BlockingPortal

from treeserve_client.backend import Backend
from treeserve_client.cutting import Batch, ContextOrError, Item, Items, Outcome, Run, to_error
from treeserve_client.identity import check_name, pin_weights
from treeserve_client.loop_thread import FOREVER_S
from treeserve_client.repeats import ItemReply
from treeserve_client.retries import MAX_RETRIES, PassingError, retry
from treeserve_client.wire.contexts import Context
from treeserve_client.wire.errors import (
    BodyTooLargeError,
    DeadlineError,
    ErrorResponse,
    FatalInputError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, Result, Role, TaskDescription

_MAX_IN_FLIGHT = 4
_FIRST_SIZE = 8
# Long enough to fill a GPU, and short enough to show progress and to lose little to an interrupt.
_WANTED_SECONDS = 4
_OUTAGE_TYPES = {UnavailableError.type, OverloadedError.type, DeadlineError.type}


class Batcher:
    """Every caller's way to a task's answers, with the same sizes, retries and checks."""

    weights: dict[Role, Weights] | None = None
    """Once it is pinned: of each model that has answered."""

    def __init__(
        self,
        backend: Backend,
        task: Mapping[str, Any],
        warn: Callable[[str], None],
        max_retries: int = MAX_RETRIES,
    ) -> None:
        """`warn` hears each of the backend's warnings once."""
        self._backend, self._task = backend, {**task, "on_error": "item"}
        self._warn, self._warnings = warn, set[str]()
        self._max_retries, self._size = max_retries, _FIRST_SIZE

    async def pin(self) -> TaskDescription:
        """Checks the task. From then on, all answers come from the same models and prompt."""
        description = await self._backend.describe(self._task)
        check_name(self._task.get("model"), description)
        self._task["prompt_version"] = description.prompt_version
        self.weights = dict(description.weights)
        return description

    async def run(self, items: Items[Item]) -> AsyncGenerator[list[tuple[Item, Outcome]]]:
        """Reads only a few batches ahead. Raises what is no fault of one context."""
        run = Run[Item](lambda: self._size)
        sent: deque[tuple[Batch[Item], asyncio.Task[list[ItemReply]]]] = deque()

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
        self,
        items: Iterable[tuple[Item, ContextOrError]],
        portal: BlockingPortal,
        measure: Callable[[Item], int] | None = None,
    ) -> Generator[list[tuple[Item, Outcome]]]:
        """As `run`. Only the requests go to the portal's thread, as a cursor belongs to its own.

        `measure` gives the bytes that an item holds, which count towards its batch's size.
        """
        run = Run[Item](lambda: self._size, measure)
        sent: deque[tuple[Batch[Item], Future[list[ItemReply]]]] = deque()

        def settle_first() -> list[tuple[Item, Outcome]]:
            # It stays in `sent` meanwhile, so that an interrupt cancels it.
            replies = sent[0][1].result(FOREVER_S)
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

    async def _answer(self, batch: Batch[Item]) -> list[ItemReply]:
        contexts = [entry.context for entry in batch if entry.context is not None]
        if not contexts:
            return []
        replies = await self._outlast_outage(contexts)
        fatal = _find_errors(replies, {FatalInputError.type})
        if len(fatal) > 1:
            # A replica's death fails its whole shard. Alone, each shows whether it is the cause.
            for index in fatal:
                [replies[index]] = await self._outlast_outage([contexts[index]])
            if not any(isinstance(reply, Result) for reply in replies):
                raise UnavailableError("replicas die under every text; see the server's log")
        return replies

    async def _outlast_outage(self, contexts: list[Context]) -> list[ItemReply]:
        """Sends again those that the model was not there for. Raises if it does not come back."""
        replies: dict[int, ItemReply] = {}
        unanswered = list(range(len(contexts)))

        async def attempt() -> None:
            nonlocal unanswered
            found = await self._decide([contexts[index] for index in unanswered])
            replies.update(zip(unanswered, found, strict=True))
            if outages := _find_errors(found, _OUTAGE_TYPES):
                unanswered = [unanswered[position] for position in outages]
                raise PassingError(to_error(next(iter(outages.values()))))

        await retry(attempt, self._max_retries)
        return list(replies.values())

    async def _decide(self, contexts: list[Context]) -> list[ItemReply]:
        started = time.monotonic()
        try:
            response = await self._backend.decide(self._task | {"contexts": contexts})
        except NotFoundError:
            raise
        except (InvalidRequestError, DeadlineError) as error:
            # The server's limits are its own, so smaller requests find them.
            if half := len(contexts) // 2:
                return await self._decide(contexts[:half]) + await self._decide(contexts[half:])
            if isinstance(error, BodyTooLargeError):
                return [error.to_response()]
            raise
        self._check(response)
        if not _find_errors(response.results, _OUTAGE_TYPES):  # which fail at no cost
            growth = min(4, _WANTED_SECONDS / (time.monotonic() - started))
            self._size = max(1, int(len(contexts) * growth))
        return response.results

    def _check(self, response: DecisionResponse) -> None:
        check_name(self._task.get("model"), response)
        if self.weights is not None:
            pin_weights(self.weights, response.weights)
        for warning in response.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._warn(warning)


def _find_errors(replies: list[ItemReply], types: set[str]) -> dict[int, ErrorResponse]:
    """By index."""
    return {
        index: reply
        for index, reply in enumerate(replies)
        if isinstance(reply, ErrorResponse) and reply.error.type in types
    }
