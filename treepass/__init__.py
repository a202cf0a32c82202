"""Everything that runs a model. Importing this file imports neither vLLM nor PyTorch."""

from importlib import metadata

VLLM_VERSION = "0.36.0"
SPECULATIVE_METHOD = "treeserve"
CPU_ENVIRONMENT = {"TREESERVE_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
"""Keeps an engine off the machine's GPUs, if it is set before vLLM is imported."""


def register_speculation() -> None:
    """The `vllm.general_plugins` entry point, which runs in each of an engine's processes."""
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(
        SPECULATIVE_METHOD, "treepass.worker.speculator.IdleSpeculatorConfig"
    )


def check_vllm_version() -> None:
    installed = metadata.version("vllm")
    if installed.partition("+")[0] != VLLM_VERSION:
        raise RuntimeError(
            f"treeserve extends the internals of vLLM {VLLM_VERSION}, but {installed} is"
            f" installed. Install vllm=={VLLM_VERSION}."
        )
