"""Shards name their prefix and trees by digest, so that a large one reaches each replica once."""

import hashlib
import pickle
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from cachetools import LRUCache

from tokentree.shard import Shard

Digest: TypeAlias = bytes

# A smaller part costs less to send every time than a miss does once.
_MIN_OMITTED_BYTES = 8 * 2**10
_MAX_KEPT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class PackedShard:
    prefix: Digest
    queries: list[Digest]
    parts: dict[Digest, bytes]
    """The pickles of the prefix and the queries, or of some."""
    rest: Shard
    """With an empty prefix, and no queries."""


class _Part(NamedTuple):
    value: Any
    digest: Digest
    pickled: bytes


def _make_cache() -> LRUCache[Any, _Part]:
    return LRUCache(_MAX_KEPT_BYTES, lambda part: min(len(part.pickled), _MAX_KEPT_BYTES // 2))


class ShardPacker:
    """In a router."""

    def __init__(self) -> None:
        # Keyed by `id`, which stays unique while the part holds its value.
        self._sent = _make_cache()

    def pack(self, shard: Shard) -> tuple[PackedShard, PackedShard]:
        """Whole, and without the large parts that have been sent before, to any replica."""
        values = {id(value): value for value in (shard.prefix, *shard.queries)}
        parts, unsent, salt = {}, {}, shard.cache_salt
        for id_, value in values.items():
            if (part := self._sent.get((id_, salt))) is None:
                pickled = pickle.dumps(value)
                # Salted, or a miss's delay would tell one caller of another's prefix.
                part = _Part(
                    value, hashlib.sha256(ascii(salt).encode() + pickled).digest(), pickled
                )
                unsent[part.digest] = pickled
                if len(pickled) >= _MIN_OMITTED_BYTES:
                    self._sent[id_, salt] = part
            parts[id_] = part
        whole = PackedShard(
            parts[id(shard.prefix)].digest,
            [parts[id(query)].digest for query in shard.queries],
            {part.digest: part.pickled for part in parts.values()},
            replace(shard, prefix=[], queries=[]),
        )
        return whole, replace(whole, parts=unsent)


class ShardUnpacker:
    """In a replica."""

    def __init__(self) -> None:
        self._received = _make_cache()

    def unpack(self, packed: PackedShard) -> Shard | None:
        """None if a part has not come here, or has been forgotten."""
        values = {}
        for digest in {packed.prefix, *packed.queries}:
            if (part := self._received.get(digest)) is None:
                if (pickled := packed.parts.get(digest)) is None:
                    return None
                self._received[digest] = part = _Part(pickle.loads(pickled), digest, pickled)
            values[digest] = part.value
        queries = [values[digest] for digest in packed.queries]
        return replace(packed.rest, prefix=values[packed.prefix], queries=queries)
