import atexit
import gc
import math
import mmap
from contextlib import nullcontext
from typing import Any

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import utils
from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from treepass.config.arithmetic import has_amx, has_avx512, is_amd
from treepass.config.obstacles import has_recurrent_layers
from treepass.config.settings import ARITHMETIC_KEY, IS_DRAFTER_KEY, STEP_TIME_KEY, get_settings
from treepass.cpu.attention import MaskedAttention, TorchAttention
from treepass.cpu.heap import reuse_free_memory
from treepass.cpu.linear import pack_weights
from treepass.cpu.loading import loading_narrow_weights
from treepass.cpu.scan import TORCH_KERNELS
from treepass.cpu.trace import TracedForward
from treepass.patches import check_patches, patch, patching
from treepass.worker.draft_runner import DraftRunner
from treepass.worker.gpu_worker import TreeWorker


class CpuTreeRunner(DraftRunner):
    attention_class = MaskedAttention
    steps_overlap = False
    recurrence_kernels = TORCH_KERNELS

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        with patching(utils, "_allocate_kv_cache_buffer", _map_zeros):
            super().initialize_kv_cache(*args, **kwargs)

    def _init_kv_zero_meta(self) -> None:
        self.kv_block_zeroer = CPUKVBlockZeroer(
            self.device,
            (group for groups in self.attn_groups for group in groups),
            self.kernel_block_sizes,
            self.compilation_config.static_forward_context,
            self.kv_cache_config.num_blocks,
        )


def _map_zeros(size: int, _device: torch.device) -> torch.Tensor:
    """Its pages take no memory until they are written."""
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.int8)


class CpuTreeWorker(CPUWorker, TreeWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_patches("cpu_rank")
        # Each collection walks all that was imported. Loading runs several, and so does exiting,
        # which would outlast the 5 s after which vLLM kills the process.
        gc.freeze()
        atexit.register(gc.freeze)
        # Skips CPUWorker, which binds memory to a NUMA node through a compiled operator.
        TreeWorker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # vLLM compiles some small functions in any mode, which takes a C++ compiler and seconds.
        torch.compiler.set_stance("force_eager")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = CpuTreeRunner(self.vllm_config, self.device)  # type: ignore[assignment]

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        num_threads = torch.get_num_threads()
        is_float32 = self.model_config.dtype == torch.float32
        with loading_narrow_weights() if is_float32 else nullcontext():
            super().load_model(load_dummy_weights=load_dummy_weights)
        # Loading leaves one thread, which suits a GPU's host.
        torch.set_num_threads(max(1, num_threads // self.parallel_config.world_size))
        if is_float32:
            drafter: Any = getattr(self.model_runner.speculator, "model", None)  # vLLM's own
            settings = get_settings(self.vllm_config)
            arithmetic = settings.get(ARITHMETIC_KEY, "float32")
            step_s = settings.get(STEP_TIME_KEY, math.inf)
            pack_weights(torch.nn.ModuleList([self.get_model(), drafter]), step_s, arithmetic)
            # PyTorch's attention gains from bfloat16 only with AMX.
            TorchAttention.may_round = arithmetic != "float32" and has_amx()
            # Its products are MKL's, which are slow on AMD's processors.
            TorchAttention.prefers_onednn = is_amd() and has_avx512()

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        settings, model = get_settings(self.vllm_config), self.get_model()
        is_traceable = not (has_recurrent_layers(self.model_config) or self.model_config.is_moe)
        if settings.get(IS_DRAFTER_KEY) and is_traceable:
            patch(model, "forward", TracedForward(model))
        reuse_free_memory()
        return times

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes is None:
            raise ValueError("on a CPU, kv_cache_memory_bytes must be set")
        return super().determine_available_memory()
