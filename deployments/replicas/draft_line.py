"""A direct connection from a target to one drafter.

Every round of generation waits for its draft, and a call through Serve takes about as long as the
drafting. So Serve carries a text's first round, and names the line for the others.
"""

import asyncio
import logging
import pickle
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from speculative import Draft, DraftRequest

logger = logging.getLogger("treeserve")

_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class LineAddress:
    host: str
    port: int
    key: bytes = field(repr=False)
    """It travels only through Serve. The drafter reads nothing from a caller that lacks it."""


async def listen(
    host: str, draft_all: Callable[[list[DraftRequest]], Awaitable[dict[str, Draft]]]
) -> tuple[asyncio.Server, LineAddress]:
    key = secrets.token_bytes(32)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                is_known = secrets.compare_digest(await reader.readexactly(len(key)), key)
            while is_known:
                _send(writer, await draft_all(await _receive(reader)))
        except (OSError, EOFError):
            pass
        except Exception:
            logger.exception("Hanging up on a target.")
        finally:
            writer.close()

    server = await asyncio.start_server(answer, host, 0)
    return server, LineAddress(host, server.sockets[0].getsockname()[1], key)


class DraftLine:
    """The target's end. Once broken, it stays so."""

    def __init__(self, address: LineAddress) -> None:
        self._address, self._turn = address, asyncio.Lock()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.is_broken = False

    async def draft_all(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        """Gives none if the line breaks."""
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._turn:
                if not self._streams:
                    address = self._address
                    self._streams = await asyncio.open_connection(address.host, address.port)
                    self._streams[1].write(address.key)
                _send(self._streams[1], requests)
                drafts: dict[str, Draft] = await _receive(self._streams[0])
                return drafts
        except (OSError, EOFError) as error:
            logger.info("The line to a drafter broke (%s).", type(error).__name__)
            self.is_broken = True
            self.close()
            return {}

    @property
    def has_hung_up(self) -> bool:
        return bool(self._streams and self._streams[0].at_eof())

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(8) + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))
