"""Replies by the digest of their context, so that a context that repeats is scored once."""

from dataclasses import dataclass
from typing import TypeAlias

from cachetools import LRUCache
from pydantic import TypeAdapter

from treeserve_client.wire.errors import DecisionError, ErrorResponse, InvalidRequestError
from treeserve_client.wire.response import Result

ItemReply: TypeAlias = Result | ErrorResponse

MAX_BYTES = 32 * 2**20
_ENTRY_BYTES = 350  # what Python spends on an entry, beside its JSON
_REPLY = TypeAdapter[ItemReply](ItemReply)


@dataclass(slots=True)
class ReplySlot:
    """Holds the reply for all copies of one context. As JSON, so that each reads its own."""

    digest: bytes
    data: bytes = b""

    def read(self) -> ItemReply:
        return _REPLY.validate_json(self.data)


class Repeats:
    def __init__(self) -> None:
        self._awaited: dict[bytes, ReplySlot] = {}
        self._answered = LRUCache[bytes, ReplySlot](MAX_BYTES, _weigh)

    def find(self, digest: bytes) -> ReplySlot | None:
        return self._awaited.get(digest) or self._answered.get(digest)

    def expect(self, digest: bytes) -> ReplySlot:
        slot = self._awaited[digest] = ReplySlot(digest)
        return slot

    def fill(self, slot: ReplySlot, reply: ItemReply) -> None:
        slot.data = reply.model_dump_json().encode()
        del self._awaited[slot.digest]
        if _is_lasting(reply) and _weigh(slot) <= MAX_BYTES:
            self._answered[slot.digest] = slot


def _weigh(slot: ReplySlot) -> int:
    return len(slot.data) + _ENTRY_BYTES


def _is_lasting(reply: ItemReply) -> bool:
    """A fault of the server's may pass, so a later copy is sent again."""
    return isinstance(reply, Result) or isinstance(
        DecisionError.of(reply.error.code, ""), InvalidRequestError
    )
