import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from treepass.patches import patch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform without the compiled operators that only its CPU build has.

    vLLM imports this file while it is itself half imported, so other imports wait until used.
    """

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # Every named architecture selects compiled operators somewhere.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        from vllm.model_executor.models import registry

        # To leave CUDA untouched, vLLM imports itself once more to inspect a new architecture.
        patch(registry, "_run_in_subprocess", lambda fn: fn())

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "treepass.cpu.lora.GroupedLora"

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from treepass.worker.layers.settings import FP8_DTYPES

        wanted, cache_dtypes = attn_selector_config, (None, "auto", *FP8_DTYPES)
        unsupported = {
            "latent attention": wanted.use_mla,
            "sparse attention": wanted.use_sparse,
            f"a KV cache in {wanted.kv_cache_dtype}": wanted.kv_cache_dtype not in cache_dtypes,
            "non-causal attention": wanted.attn_type != "decoder" or wanted.use_non_causal,
        }
        if names := [name for name, is_wanted in unsupported.items() if is_wanted]:
            raise NotImplementedError(f"this model needs a GPU, for {', '.join(names)}")
        return "treepass.cpu.attention.TorchAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "treepass.cpu.worker.CpuTreeWorker"
        # The interpreter must be chosen before Triton is imported, which takes a new process.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Idle threads spin for milliseconds by default, which stalls engines that share cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "50000")
        # A trace can hold a layer's name only as a string.
        os.environ.setdefault("VLLM_USE_LAYERNAME", "0")

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from treepass.cpu.kernels import replace_kernels

        replace_kernels()
