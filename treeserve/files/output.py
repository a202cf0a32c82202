"""An output file that an interrupted run can take up again."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treeserve.files.checkpoint import (
    HINT,
    Checkpoint,
    find_model,
    load_checkpoint,
    locate_checkpoint,
)
from treeserve.files.table import FileError


@dataclass
class Output:
    file: BinaryIO
    checkpoint: Checkpoint
    path: Path | None = None
    """None for standard output."""

    def append(self, data: bytes, num_rows: int = 0, num_failed: int = 0) -> None:
        self._write(data)
        self.checkpoint.advance(data, num_rows, num_failed)
        if self.path:
            self.checkpoint.save(self.path)

    def end(self, footer: bytes) -> None:
        """The checkpoint leaves it out, so that a run which is killed here writes it just once."""
        self._write(footer)

    def _write(self, data: bytes) -> None:
        if self.path and not self._is_untouched(self.path):
            raise FileError(f"{self.path}: was changed by another program while it was written")
        self.file.write(data)
        self.file.flush()
        if self.path:
            os.fsync(self.file.fileno())

    def _is_untouched(self, path: Path) -> bool:
        """An editor may save a new file under the name, which later rows would never reach."""
        own = os.fstat(self.file.fileno())
        is_named = path.exists() and os.path.samestat(own, path.stat())
        return is_named and own.st_size == self.checkpoint.num_bytes


class OutputFile:
    """It grows under its own name, or in a draft if an old file is to stay until it is whole."""

    def __init__(self, path: Path) -> None:
        self._path = self._first_place = path
        self._draft = Path(f"{path.resolve() if path.is_symlink() else path}.replacement")

    def find_model(self, job: Mapping[str, str]) -> str | None:
        """The one that began this job, if the output is an unfinished start of it."""
        return find_model(self._draft, job) or find_model(self._path, job)

    def find_checkpoint(self, fresh: Checkpoint, overwrite: bool) -> Checkpoint:
        """Where `open` would go on from. Raises as it would, and changes no file."""
        return self._choose(fresh, overwrite)[1]

    @contextmanager
    def open(self, fresh: Checkpoint, overwrite: bool) -> Iterator[Output]:
        """`fresh` is the checkpoint of a start. The file is whole if the block ends well."""
        with ExitStack() as locks:
            existing = filter(Path.exists, [self._path, self._draft])
            files = {path: locks.enter_context(_lock(path)) for path in existing}
            place, checkpoint = self._choose(fresh, overwrite)
            file = files.get(place) or locks.enter_context(_lock(place))
            if place == self._draft and self._path.exists():
                shutil.copymode(self._path, place)
            checkpoint.save(place)
            file.truncate(checkpoint.num_bytes)
            try:
                yield Output(file, checkpoint, place)
                if place == self._draft:
                    locate_checkpoint(self._path).unlink(missing_ok=True)
                    self._publish()
            except BaseException:
                if not checkpoint.num_rows:
                    place.unlink(missing_ok=True)
                    locate_checkpoint(place).unlink(missing_ok=True)
                raise
            locate_checkpoint(place).unlink(missing_ok=True)

    def _choose(self, fresh: Checkpoint, overwrite: bool) -> tuple[Path, Checkpoint]:
        """The file to write in, and how much of it stays."""
        place = next(filter(_has_content, [self._draft, self._path]), None)
        if place is None:
            return self._first_place, fresh
        if not overwrite:
            return place, _resume(place, fresh)
        with suppress(FileError):
            # Version 1 cannot show that it is the same job.
            if (checkpoint := _resume(place, fresh)).version > 1:
                return place, checkpoint
        return self._draft, fresh

    def _publish(self) -> None:
        """Turns the draft into the output."""
        self._draft.replace(self._path.resolve())


def already_exists(path: Path) -> FileError:
    return FileError(f"{path}: already exists. {HINT}")


def _resume(path: Path, fresh: Checkpoint) -> Checkpoint:
    if not locate_checkpoint(path).exists():
        raise already_exists(path)
    return load_checkpoint(path, fresh)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@contextmanager
def _lock(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"{path}: is being written by another run") from None
        yield file
