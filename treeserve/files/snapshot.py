"""A file's bytes as they were first read. A command reads its input several times."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from treeserve.files.table import FileError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK_BYTES = 2**18


class InputChangedError(FileError):
    """Its message names the file."""


class Snapshot:
    """Keeps a checksum of each block, as a copy would need as much disk again.

    What is appended after the first opening is left out.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._size: int | None = None
        self._checksums: dict[int, int] = {}

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Reading raises `InputChangedError` before it would give a byte that has changed."""
        with self._path.open("rb", buffering=0) as file:
            if self._size is None:
                self._size = os.fstat(file.fileno()).st_size
            reader: io.BufferedReader = io.BufferedReader(_Reader(self, file.fileno(), self._size))
            with reader:
                yield reader

    def read_block(self, descriptor: int, start: int, size: int) -> bytes:
        block = os.pread(descriptor, size, start)
        checksum = zlib.crc32(block)
        if len(block) < size or self._checksums.setdefault(start, checksum) != checksum:
            raise InputChangedError(f"{self._name}: has changed since this command began")
        return block


class _Reader(io.RawIOBase):
    def __init__(self, snapshot: Snapshot, descriptor: int, size: int) -> None:
        self._size = size
        self._position = 0
        self._read_block = lru_cache(maxsize=1)(partial(snapshot.read_block, descriptor))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % _BLOCK_BYTES
        start = self._position - offset
        block = self._read_block(start, min(_BLOCK_BYTES, self._size - start))
        target = memoryview(buffer).cast("B")
        data = block[offset : offset + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
