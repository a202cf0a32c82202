"""Chooses an attention backend that can run on a machine with no CUDA toolkit.

vLLM prefers FlashInfer on a B200 and for most FP8 caches, without checking for the `nvcc` that
FlashInfer compiles its kernels with.
"""

from collections.abc import Callable

from vllm.platforms import current_platform
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from treepass.patches import wrap
from treepass.worker.toolkit import use_toolkit_of_wheels

# Triton's backend accepts an FP8 cache on any card, and then fails below this capability.
_TRITON_FP8_CAPABILITY = 89


def choose_backends_that_can_run() -> None:
    """Call it before the model is built."""
    # vLLM keeps this answer, so its other uses of FlashInfer stay off if we supply a toolkit.
    if not has_flashinfer():
        wrap(current_platform, "get_attn_backend_cls", _choose)


def _choose(
    stock: Callable[..., str],
    selected_backend: AttentionBackendEnum | None,
    attn_selector_config: AttentionSelectorConfig,
    num_heads: int | None = None,
) -> str:
    backend = selected_backend or find_ready_backend(attn_selector_config, num_heads)
    path = stock(backend, attn_selector_config=attn_selector_config, num_heads=num_heads)
    if "flashinfer" in path:
        use_toolkit_of_wheels()
    return path


def find_ready_backend(
    wanted: AttentionSelectorConfig, num_heads: int | None = None
) -> AttentionBackendEnum | None:
    """vLLM's first choice among the backends that need no `nvcc`."""
    capability = current_platform.get_device_capability()
    assert capability
    is_fp8 = (wanted.kv_cache_dtype or "").startswith("fp8")
    valid, _ = current_platform.get_valid_backends(capability, wanted, num_heads)
    backends: list[AttentionBackendEnum] = [candidate.backend for candidate in valid]
    for backend in backends:
        if backend is AttentionBackendEnum.TRITON_ATTN and is_fp8:
            if capability.to_int() >= _TRITON_FP8_CAPABILITY:
                return backend
        elif "FLASHINFER" not in backend.name:
            return backend
    return None
