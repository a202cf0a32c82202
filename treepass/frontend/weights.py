"""Tells one model's weights from another's. Profiles store the result, so it must not change."""

import hashlib
from pathlib import Path

from vllm.config import ModelConfig

from decision.calibration.profile import Weights

_SUFFIXES = {".safetensors", ".bin", ".pt", ".gguf", ".jinja"}
_NAMES = {"config.json", "tokenizer.json", "tokenizer_config.json"}
# Reading whole files would double a start's time, and training changes every part of them.
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


def identify_weights(config: ModelConfig) -> Weights:
    revision: str | None
    if (folder := Path(config.model)).is_dir():
        name, revision = folder.resolve().name, _digest(folder)
    else:
        name, revision = config.model, getattr(config.revision, "resolved", config.revision)
    return Weights(model=name, revision=str(revision or "main"), quantization=config.quantization)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.is_file() and (path.suffix in _SUFFIXES or path.name in _NAMES):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
