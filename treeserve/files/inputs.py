"""The files that arguments stand for, and their bytes and lines."""

import codecs
import gzip
import hashlib
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from treeserve.files.formats import KINDS, FileFormat
from treeserve.files.snapshot import Snapshot
from treeserve.files.table import FileError
from treeserve_client.wire.errors import quote
from treeserve_client.wire.limits import MAX_BODY_BYTES

STANDARD_INPUT = Path("-")
_ENCODING_HINT = "Save it as UTF-8, or give --encoding (Excel's are cp1252 and utf-16)."


class InputFile:
    """Its bytes are at `location`, and its images' paths start from `folder`."""

    def __init__(self, path: Path, format_name: str | None = None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self.format = FileFormat.of(f"_.{format_name}" if format_name else path.name)
        if not self.format.is_readable:
            raise FileError(
                f"{self.name}: its format must be {', '.join(KINDS)}, or a text format with .gz."
                " Name it by its suffix or with --format."
            )
        self.location, self.folder = path, path.parent
        if path == STANDARD_INPUT or not path.is_file():
            # A file is read more than once. This copy has no name, so no kill leaves it behind.
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as pipe:
                shutil.copyfileobj(pipe, self._copy)
            self._copy.flush()
            self.location, self.folder = Path(f"/dev/fd/{self._copy.fileno()}"), Path()
        self._snapshot = Snapshot(self.location, self.name)

    def digest(self) -> str:
        with self._snapshot.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def has_byte_order_mark(self) -> bool:
        with self.open_bytes() as file:
            return file.read(3) == codecs.BOM_UTF8

    def read_lines(self, encoding: str) -> Iterator[str]:
        with self.open_text(encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_BODY_BYTES), ""), 1):
                if len(line) == MAX_BODY_BYTES:
                    raise FileError(f"line {number} is over {MAX_BODY_BYTES:,} characters long")
                if number == 1 and "\0" in line:
                    raise UnicodeError
                yield line

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        with self.open_bytes() as data:
            try:
                codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                file = io.TextIOWrapper(data, codec, newline="")
            except LookupError:
                raise FileError(
                    f"cannot be read as {quote(encoding)}, which is no text encoding"
                ) from None
            try:
                yield file
            except UnicodeError:
                raise FileError(f"is not {encoding} text. {_ENCODING_HINT}") from None

    @contextmanager
    def open_bytes(self) -> Iterator[gzip.GzipFile | io.BufferedReader]:
        """They are the same each time, or else reading raises `InputChangedError`."""
        try:
            with self._snapshot.open() as file:
                yield gzip.GzipFile(fileobj=file) if self.format.is_gzip else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FileError(f"is not a whole gzip file: {error}") from None


def open_inputs(path: Path, format_name: str | None) -> list[InputFile]:
    """A file, or a folder's files. There, a format chooses among them."""
    if path == STANDARD_INPUT or not path.is_dir():
        return [InputFile(path, format_name)]
    # Spark, Excel and macOS leave files of their own beside the data.
    paths = [
        own for own in path.iterdir() if own.is_file() and not own.name.startswith((".", "_", "~"))
    ]
    readable = [own for own in paths if FileFormat.of(own.name).is_readable]
    files = [InputFile(own) for own in sorted(readable, key=_by_number)]
    wanted = [FileFormat.of(f"_.{format_name}").kind] if format_name else KINDS
    files = [file for file in files if file.format.kind in wanted]
    if not files:
        raise FileError(f"{path}: has no file of {', '.join(wanted)} directly in it")
    if len(kinds := sorted({file.format.kind for file in files})) > 1:
        raise FileError(f"{path}: has files of {' and '.join(kinds)}. Choose with --format.")
    return files


def _by_number(path: Path) -> tuple[list[str | int], str]:
    """So that part-2 comes before part-10."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
