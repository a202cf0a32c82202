"""Tells one model's weights from another's. Profiles store the result, so it must not change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants, resolve_revision

from treeserve_client.wire.profile import Weights

_SUFFIXES = {".safetensors", ".bin", ".pt", ".gguf", ".jinja"}
_NAMES = {"config.json", "tokenizer.json", "tokenizer_config.json"}
# Reading whole files would double a start's time, and training changes every part of them.
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


def identify_weights(model: str, commit: str | None, quantization: str | None = None) -> Weights:
    if (folder := Path(model)).is_dir():
        model, commit = folder.resolve().name, digest_files(filter(_is_of_model, folder.iterdir()))
    return Weights(model=model, revision=str(commit or "main"), quantization=quantization)


def find_commit(model: str, revision: str | None) -> str | None:
    """The one that a branch or tag of the hub stands for now. A folder has none."""
    if Path(model).exists():
        return None
    is_offline = constants.HF_HUB_OFFLINE
    return resolve_revision(model, revision=revision, local_files_only=is_offline).resolved


def digest_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _is_of_model(path: Path) -> bool:
    return path.is_file() and (path.suffix in _SUFFIXES or path.name in _NAMES)
