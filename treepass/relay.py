"""The local socket between a scheduler, which needs drafts, and its replica, which can get them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from tempfile import TemporaryDirectory
from typing import TypeAlias

import zmq
import zmq.asyncio

from speculative import Draft, DraftRequest

logger = logging.getLogger("treeserve")

DraftSource: TypeAlias = Callable[[list[DraftRequest]], Awaitable[dict[str, Draft]]]


class Relay:
    """The replica's end. `source` may take as long as it likes, and is called once at a time."""

    def __init__(self, source: DraftSource) -> None:
        self._folder = TemporaryDirectory(prefix="treeserve-")  # closed to other users
        self.address = f"ipc://{self._folder.name}/drafts"
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.bind(self.address)
        self._task = asyncio.create_task(self._serve(source))

    async def _serve(self, source: DraftSource) -> None:
        while True:
            requests = await self._socket.recv_pyobj()
            try:
                drafts = await source(requests)
            except Exception:
                logger.exception("Drafting failed.")
                drafts = {}
            await self._socket.send_pyobj(drafts)

    def close(self) -> None:
        self._task.cancel()
        self._socket.close(linger=0)
        self._folder.cleanup()


class RelayLine:
    """The scheduler's end. After a missed deadline, it is busy until that reply has come."""

    def __init__(self, address: str) -> None:
        self._socket = zmq.Context[zmq.Socket[bytes]].instance().socket(zmq.PAIR)
        self._socket.linger = 0
        self._socket.connect(address)
        self._is_waiting = False

    def is_free(self) -> bool:
        self.receive(0)  # a late reply is for text that has moved on
        return not self._is_waiting

    def send(self, requests: list[DraftRequest]) -> None:
        self._socket.send_pyobj(requests)
        self._is_waiting = True

    def receive(self, timeout_s: float) -> dict[str, Draft]:
        if not (self._is_waiting and self._socket.poll(round(1000 * timeout_s))):
            return {}
        self._is_waiting = False
        drafts: dict[str, Draft] = self._socket.recv_pyobj()
        return drafts
