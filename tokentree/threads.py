"""Work in threads that ends when its caller is cancelled, as by a deadline."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from functools import partial
from threading import Event
from typing import TypeVar

Item = TypeVar("Item")
Returned = TypeVar("Returned")

_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)


async def run_in_thread(
    function: Callable[..., Returned], *args: object, threads: Executor | None = None
) -> Returned:
    """If this is cancelled, `function` stops at its next `checkpoint`."""
    context, abandoned = copy_context(), Event()
    context.run(_abandoned.set, abandoned)
    call = partial(context.run, function, *args)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, call)
    finally:
        abandoned.set()


def checkpoint() -> None:
    """Ends the work if nobody waits for it. Outside `run_in_thread`, it does nothing."""
    abandoned = _abandoned.get()
    if abandoned and abandoned.is_set():
        raise asyncio.CancelledError


def with_checkpoints(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        checkpoint()
        yield item
