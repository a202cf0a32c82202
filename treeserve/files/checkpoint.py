"""The resume file beside an unfinished output. Every version of it must always load."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from treeserve.files.table import FileError
from treeserve_client.identity import describe_change
from treeserve_client.replacing import replacing
from treeserve_client.wire.profile import PromptVersion, Weights
from treeserve_client.wire.response import Role

HINT = "Choose another name, or give --overwrite."
_BLOCK_BYTES = 2**20


class Checkpoint(BaseModel):
    """What the output holds past `num_bytes` is written again."""

    version: Literal[1, 2] = 2
    """That of the job's start. Version 1 began with no `weights` and no `checksum`."""
    job: dict[str, str]
    """All that decides the output's content, by the name that a message gives it."""
    weights: dict[Role, Weights] = {}
    """Of each model that has answered."""
    prompt_version: PromptVersion | None = 1
    """None until a row is answered. A file without this key is from before prompt version 2."""
    num_bytes: int = 0
    checksum: int | None = None
    """The CRC-32 of those bytes."""
    num_rows: int = 0
    num_failed: int = 0

    def advance(self, data: bytes, num_rows: int, num_failed: int) -> None:
        self.num_bytes += len(data)
        self.checksum = zlib.crc32(data, self.checksum or 0)
        self.num_rows += num_rows
        self.num_failed += num_failed

    def save(self, output: Path) -> None:
        path = locate_checkpoint(output)
        # Always one name, so that kills leave no pile of drafts.
        with replacing(path, path.with_suffix(".resume-new")) as file:
            file.write(self.model_dump_json().encode())


def locate_checkpoint(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def load_checkpoint(output: Path, fresh: Checkpoint) -> Checkpoint:
    """Raises `FileError` unless `output` is an intact start of the job that `fresh` would begin."""
    try:
        checkpoint = Checkpoint.model_validate_json(locate_checkpoint(output).read_bytes())
    except ValidationError:
        raise FileError(f"{output}: has a checkpoint that cannot be read. {HINT}") from None
    if changes := _list_changes(checkpoint, fresh):
        raise FileError(f"{output}: was begun with a different {' and '.join(changes)}. {HINT}")
    checksum = _compute_checksum(output, checkpoint.num_bytes)
    if not _is_intact(output, checkpoint, checksum):
        raise FileError(f"{output}: has been changed since it was begun. {HINT}")
    checkpoint.checksum = checksum
    checkpoint.weights |= fresh.weights
    checkpoint.prompt_version = checkpoint.prompt_version or fresh.prompt_version
    return checkpoint


def find_model(output: Path, job: Mapping[str, str]) -> str | None:
    """The one that began `output`, if that is unfinished and all else about its job is the same."""
    try:
        begun = Checkpoint.model_validate_json(locate_checkpoint(output).read_bytes())
    except (OSError, ValidationError):
        return None
    if set(_list_changes(begun, Checkpoint(job=dict(job), prompt_version=None))) - {"model"}:
        return None
    return begun.weights["target"].model if "target" in begun.weights else begun.job.get("model")


def _list_changes(begun: Checkpoint, fresh: Checkpoint) -> list[str]:
    changes = [name for name, value in fresh.job.items() if begun.job.get(name, "") != value]
    if begun.weights and "model" in changes:  # its name counts only for want of its weights
        changes.remove("model")
    if begun.prompt_version and fresh.prompt_version not in (None, begun.prompt_version):
        changes.append("prompt version")
    if change := describe_change(begun.weights, fresh.weights):
        changes.append(f"model: {change}")
    return changes


def _compute_checksum(path: Path, num_bytes: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, num_bytes, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, num_bytes - start)), checksum)
    return checksum


def _is_intact(output: Path, checkpoint: Checkpoint, checksum: int) -> bool:
    if output.stat().st_size < checkpoint.num_bytes:
        return False
    if checkpoint.checksum is not None:
        return checksum == checkpoint.checksum
    # Without a checksum, an edit shows only if the last row's line no longer ends there.
    if not checkpoint.num_bytes or output.suffix.lower() in (".gz", ".json"):
        return True
    with output.open("rb") as file:
        file.seek(checkpoint.num_bytes - 1)
        return file.read(1) == b"\n"
