"""LoRA adapters as PEFT saves them. Finding one imports neither vLLM nor PyTorch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, snapshot_download

from treepass.models.weights import digest_files

_CONFIG = "adapter_config.json"
_FILES = [_CONFIG, "adapter_model.safetensors", "adapter_model.bin"]


class Adapter(NamedTuple):
    folder: Path
    rank: int
    digest: str
    """Of its files, so it does not depend on where they lie or on the adapter's name."""


def find_adapters(sources: Mapping[str, str]) -> dict[str, Adapter]:
    """Each source is a folder, or a Hugging Face name. Raises `ValueError`."""
    adapters = {}
    for name, source in sources.items():
        try:
            adapters[name] = _find(source)
        except (OSError, ValueError) as error:
            raise ValueError(f"adapter {name}: {' '.join(str(error).split())}") from None
    return adapters


def _find(source: str) -> Adapter:
    if not (folder := Path(source)).exists():
        if source.startswith(("/", ".")):
            raise ValueError(f"the folder {source} does not exist")
        is_offline = constants.HF_HUB_OFFLINE
        folder = Path(snapshot_download(source, allow_patterns=_FILES, local_files_only=is_offline))
    if not (folder / _CONFIG).is_file():
        raise ValueError(f"{source} has no {_CONFIG}, so PEFT did not save it")
    config = json.loads((folder / _CONFIG).read_bytes())
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"{source} is of type {kind}, not LORA")
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    files = [path for name in _FILES if (path := folder / name).exists()]
    return Adapter(folder.resolve(), rank, digest_files(files))
