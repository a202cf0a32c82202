"""Starts an engine's core from a process that may be a user's script or notebook."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from multiprocessing import resource_tracker, spawn, util
from multiprocessing.context import BaseContext, ForkServerProcess, SpawnContext, SpawnProcess
from typing import TYPE_CHECKING, Any

from vllm.utils.system_utils import kill_process_tree
from vllm.v1.engine import utils as vllm_launcher

from treepass.frontend.head_start import has_head_start
from treepass.patches import wrap

if TYPE_CHECKING:  # a core imports this file too
    from vllm.v1.engine.async_llm import AsyncLLM


class _Launch(SpawnContext):
    """The multiprocessing context of one engine's start."""

    def __init__(self) -> None:
        self.cores: list[_Core] = []
        self.is_cancelled = False

    def Process(self, **options: Any) -> "_Core":  # type: ignore[override]
        return _ForkedCore(**options) if has_head_start() else _Core(**options)

    def cancel(self) -> None:
        self.is_cancelled = True
        for core in self.cores:
            core.kill_with_ranks()


_launch: ContextVar[_Launch | None] = ContextVar("launch", default=None)
"""Set only in the threads of our starts, so that the user's own processes begin as ever."""


class _Core(SpawnProcess):
    def start(self) -> None:
        launch = _launch.get()
        assert launch
        # Ctrl-C reaches a terminal's or a notebook's whole process group, and must not end an
        # engine that the user goes on with. The core inherits this mask, which starting the
        # tracker would undo.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        super().start()
        # An exiting Python would wait for it for ever.
        util.Finalize(None, self.kill_with_ranks, exitpriority=0)
        launch.cores.append(self)
        if launch.is_cancelled:
            self.kill_with_ranks()

    def run(self) -> None:
        threading.Thread(target=_die_with_parent, daemon=True).start()
        super().run()

    def kill_with_ranks(self) -> None:
        if self.pid and self.is_alive():
            kill_process_tree(self.pid)


class _ForkedCore(_Core):
    """From a server that began before vLLM had set its variables."""

    _Popen = staticmethod(ForkServerProcess._Popen)  # type: ignore[assignment]

    def start(self) -> None:
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.update(self._variables)
        super().run()


async def launch_engine(make: Callable[[], "AsyncLLM"]) -> "AsyncLLM":
    """Runs `make`, which blocks for up to minutes, in a thread. Cancelling kills the core."""
    _install()
    launch = _Launch()
    thread = ThreadPoolExecutor(1, "launch", initializer=_launch.set, initargs=(launch,))
    made = thread.submit(make)
    thread.shutdown(wait=False)
    try:
        return await asyncio.wrap_future(made)
    except BaseException:
        launch.cancel()
        made.add_done_callback(_discard)
        raise


def _discard(made: Future["AsyncLLM"]) -> None:
    if not made.cancelled() and not made.exception():
        made.result().shutdown()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    kill_process_tree(os.getpid())


@cache
def _install() -> None:
    wrap(vllm_launcher, "get_mp_context", _choose_context)
    wrap(spawn, "get_preparation_data", _leave_out_main)


def _choose_context(stock: Callable[[], BaseContext]) -> BaseContext:
    context = stock()  # which also sets variables that the core needs
    return _launch.get() or context


def _leave_out_main(stock: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned process first runs its parent's main module, of which a core needs nothing."""
    if not _launch.get():
        return stock(name)
    users_method = multiprocessing.get_start_method(allow_none=True)
    data = stock(name)
    # That settled the default, after which the user could not choose one.
    multiprocessing.set_start_method(users_method, force=True)
    return {key: value for key, value in data.items() if not key.startswith("init_main_from")}
