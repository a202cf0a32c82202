"""Runs vLLM's GPU wheel, and its GPU model runner, on a machine with no accelerator."""

import os


def detect_platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    from vllm.platforms import builtin_platform_plugins

    if any(detect() for detect in builtin_platform_plugins.values()):
        return None
    # Kernels with no replacement here run in Triton's interpreter. vLLM accepts a Triton that
    # has no driver only while no device is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return "treepass.cpu.platform.TorchCpuPlatform"
