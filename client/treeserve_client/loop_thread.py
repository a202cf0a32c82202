"""The thread whose event loop a blocking client's backend belongs to."""

import os
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from anyio.from_thread import BlockingPortal, start_blocking_portal

FOREVER_S = 10**9
"""A timeout that never passes. Once polars is imported, Ctrl-C cannot end a wait without one."""


class LoopThread:
    """It ends when it is closed or dropped, or as Python exits. `on_close` runs in it first."""

    def __init__(self, on_close: Callable[[], Awaitable[None]]) -> None:
        resources, self._pid = ExitStack(), os.getpid()
        self._portal = portal = resources.enter_context(start_blocking_portal())
        # An iterator that was left open may still have requests in flight.
        resources.callback(portal.call, partial(portal.stop, cancel_remaining=True))
        resources.callback(portal.call, on_close)
        self.close = weakref.finalize(self, _release, resources, self._pid)

    @property
    def portal(self) -> BlockingPortal:
        if os.getpid() != self._pid:
            raise RuntimeError("the client belongs to the parent process; make a new one here")
        if not self.close.alive:
            raise RuntimeError("the client is closed; make a new one")
        return self._portal


_inherited: list[ExitStack] = []


def _release(resources: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        resources.close()
    else:
        # A forked child lacks the thread, and even dropping these would wait for it for ever.
        _inherited.append(resources)
