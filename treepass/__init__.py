"""Everything that touches vLLM's internals. Importing this file does not import vLLM."""

from importlib import metadata

VLLM_VERSION = "0.35.0"


def check_vllm_version() -> None:
    installed = metadata.version("vllm")
    if installed.partition("+")[0] != VLLM_VERSION:
        raise RuntimeError(
            f"treeserve extends the internals of vLLM {VLLM_VERSION}, but {installed} is"
            f" installed. Install vllm=={VLLM_VERSION}."
        )
