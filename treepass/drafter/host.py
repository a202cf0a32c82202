"""Runs the draft loop in vLLM's engine core, between the engine's own steps."""

import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import zmq
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCoreProc

from speculative.drafter.loop import DraftLoop
from speculative.protocol import SequenceState
from treepass.drafter.model import EngineModel
from treepass.drafter.scheduler import ReadingScheduler
from treepass.patches import patch, wrap

_IDLE_POLL_MS = 1000


class HostScheduler(ReadingScheduler):
    """vLLM has no other hook in the engine core. Its client can call any method of the core."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        patch(EngineCoreProc, "start_drafting", _start_drafting)


class AsyncHostScheduler(HostScheduler, AsyncScheduler):
    pass


def _start_drafting(core: EngineCoreProc, host: str, runs_ahead: bool) -> bytes:
    return pickle.dumps(LoopHost(core, host, runs_ahead).loop.address)


class LoopHost:
    """An idle core sleeps on a queue. Here it sleeps on the targets' socket, which saves each
    round a hand-over between threads, and the queue wakes it through a socket of its own."""

    def __init__(self, core: EngineCoreProc, host: str, runs_ahead: bool) -> None:
        self._core, self._scheduler = core, cast(ReadingScheduler, core.scheduler)
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self.model = EngineModel(core, self._wake)
        self.loop = DraftLoop(self.model, host, runs_ahead)
        self._poller = zmq.Poller()
        self._poller.register(self.loop.socket, zmq.POLLIN)
        self._poller.register(self._alarm.fileno(), zmq.POLLIN)

        wrap(core.input_queue, "_put", self._put)
        wrap(core, "_process_input_queue", self._serve)
        wrap(core, "_process_engine_step", self._step)
        core.process_input_queue_block = False
        patch(core, "count_sequences", self.loop.__len__)

    @property
    def _is_paused(self) -> bool:
        return self.model.is_only_reading and not self.loop.may_read

    def _step(self, stock: Callable[[], bool]) -> bool:
        return not self._is_paused and stock()

    def _serve(self, take_input: Callable[[], None]) -> None:
        core = self._core
        has_work = (core.has_work() and not self._is_paused) or not core.input_queue.empty()
        is_idle = not (has_work or self.model.has_read or self.loop.has_turn)
        if self._alarm.fileno() in dict(self._poller.poll(_IDLE_POLL_MS if is_idle else 0)):
            self._alarm.recv(4096)
        if self._scheduler.is_stuck:
            self._scheduler.is_stuck = False
            if ready := [s for s in self.loop.sequences if s.state is SequenceState.READY]:
                self.model.forget(ready[0])
        self.loop.serve()
        self._scheduler.has_sequences = bool(self.loop)
        take_input()

    def _put(self, stock: Callable[[Any], None], item: Any) -> None:
        stock(item)
        self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            self._bell.send(b"!")
