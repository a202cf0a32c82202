"""Scores on disk, so that no command scores a row that another has scored.

Hidden states can give a text away. So each entry is encrypted with its key, which is a digest of
its row's text, and is stored under a digest of that key.
"""

import functools
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Self, TypeVar

import diskcache
import msgspec
import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from decision.calibration.compatibility import digest_json
from tokentree import log

Entry = TypeVar("Entry", bound=msgspec.Struct)

MAX_BYTES = 2**30
_NONCE_BYTES = 12

# It reads the disk, and each row needs a key.
_find_version = functools.cache(metadata.version)


def make_key(*parts: object) -> str:
    return digest_json([_find_version("treeserve"), *parts])


def _make_cipher(key: str) -> AESGCM:
    return AESGCM(hashlib.sha256(b"cipher" + key.encode()).digest())


class ScoreCache:
    """With no folder it keeps nothing. One that fails costs only the work that it would save."""

    def __init__(
        self,
        folder: Path | None,
        warn: Callable[[str], None] = log.warn,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._folder, self._warn, self._max_bytes = folder, warn, max_bytes
        self._store: diskcache.Cache | None = None

    @classmethod
    def open_default(cls, is_wanted: bool, warn: Callable[[str], None]) -> Self:
        root = os.environ.get("TREESERVE_CACHE_DIR") or platformdirs.user_cache_dir("treeserve")
        return cls(Path(root, "scores") if is_wanted else None, warn)

    def get(self, key: str, kind: type[Entry]) -> Entry | None:
        with self._surviving():
            if (store := self._open()) is not None and (data := store.get(digest_json(key))):
                plain = _make_cipher(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
                return msgspec.msgpack.decode(plain, type=kind)
        return None

    def set(self, key: str, entry: msgspec.Struct) -> None:
        with self._surviving():
            if (store := self._open()) is not None:
                nonce = os.urandom(_NONCE_BYTES)
                sealed = _make_cipher(key).encrypt(nonce, msgspec.msgpack.encode(entry), None)
                store.set(digest_json(key), nonce + sealed)

    def _open(self) -> diskcache.Cache | None:
        if self._folder and self._store is None:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._store = diskcache.Cache(
                str(self._folder), size_limit=self._max_bytes, eviction_policy="least-recently-used"
            )
        return self._store

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            sqlite3.Error,
            diskcache.Timeout,
            msgspec.DecodeError,
            InvalidTag,
        ) as error:
            self._warn(f"going on without the cache in {self._folder}: {error}")
            self._folder = self._store = None
