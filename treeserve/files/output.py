"""An output file that an interrupted run can take up again."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import BaseModel, ValidationError

from treeserve.files.table import FileError

_HINT = "Choose another name, or give --overwrite."


class Checkpoint(BaseModel):
    """Kept beside an unfinished output. What the output holds past `num_bytes` is written again."""

    version: Literal[1] = 1
    job: dict[str, str]
    """All that decides the output's content, by the name that a message gives it."""
    prompt_version: int | None = 1
    """None until a row is answered. A file without this key is from before version 2."""
    num_bytes: int = 0
    num_rows: int = 0
    num_failed: int = 0


@dataclass
class Output:
    file: BinaryIO
    checkpoint: Checkpoint
    checkpoint_path: Path | None = None

    def append(self, data: bytes, num_rows: int = 0, num_failed: int = 0) -> None:
        self.file.write(data)
        self.file.flush()
        self.checkpoint.num_bytes += len(data)
        self.checkpoint.num_rows += num_rows
        self.checkpoint.num_failed += num_failed
        if self.checkpoint_path:
            os.fsync(self.file.fileno())
            draft = self.checkpoint_path.with_suffix(".resume-new")
            with draft.open("w") as file:
                file.write(self.checkpoint.model_dump_json())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.checkpoint_path)

    def end(self, footer: bytes) -> None:
        """The checkpoint leaves it out, so that a run which is killed here writes it just once."""
        self.file.write(footer)
        self.file.flush()


@contextmanager
def open_output(path: Path, checkpoint: Checkpoint, overwrite: bool) -> Iterator[Output]:
    """`checkpoint` is that of a fresh start. Its file goes once the block ends without an error."""
    checkpoint_path = locate_checkpoint(path)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"{path}: is being written by another run") from None
        if not overwrite and path.stat().st_size:
            checkpoint = _resume(path, checkpoint_path, checkpoint)
        output = Output(file, checkpoint, checkpoint_path)
        output.append(b"")
        file.truncate(checkpoint.num_bytes)
        try:
            yield output
        except BaseException:
            if not checkpoint.num_rows:
                path.unlink()
                checkpoint_path.unlink()
            raise
        checkpoint_path.unlink()


def locate_checkpoint(path: Path) -> Path:
    return path.with_name(f"{path.name}.resume")


def already_exists(path: Path) -> FileError:
    return FileError(f"{path}: already exists. {_HINT}")


def _resume(path: Path, checkpoint_path: Path, fresh: Checkpoint) -> Checkpoint:
    try:
        checkpoint = Checkpoint.model_validate_json(checkpoint_path.read_bytes())
    except FileNotFoundError:
        raise already_exists(path) from None
    except ValidationError:
        raise FileError(f"{path}: has a checkpoint that cannot be read. {_HINT}") from None
    changed = [name for name, value in fresh.job.items() if checkpoint.job.get(name, "") != value]
    checkpoint.prompt_version = checkpoint.prompt_version or fresh.prompt_version
    if fresh.prompt_version not in (None, checkpoint.prompt_version):
        changed.append("prompt version")
    if changed:
        raise FileError(f"{path}: was begun with a different {' and '.join(changed)}. {_HINT}")
    if path.stat().st_size < checkpoint.num_bytes:
        raise FileError(f"{path}: has been shortened since it was begun. {_HINT}")
    return checkpoint
