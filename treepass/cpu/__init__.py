"""Runs vLLM's GPU wheel, and its GPU model runner, without an accelerator."""

import gc
import os


def detect_platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    from vllm.platforms import builtin_platform_plugins

    is_chosen = os.environ.get("TREESERVE_DEVICE") == "cpu"
    detectors = (
        d for name, d in builtin_platform_plugins.items() if name == "cpu" or not is_chosen
    )
    if any(detect() for detect in detectors):
        return None
    # Kernels with no replacement here run in Triton's interpreter. vLLM accepts a Triton that
    # has no driver only while no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # At Python's threshold, collecting takes a sixth of vLLM's import, which an engine does twice.
    gc.set_threshold(50_000)
    return "treepass.cpu.platform.TorchCpuPlatform"
