"""CUDA graphs of whole mixed steps, attention and the tree kernel included.

vLLM leaves attention out of the graphs of any step but a uniform decode. Launching it layer by
layer then takes a short prefill longer than its arithmetic does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CreateForwardFn,
    CudaGraphManager,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from treepass.worker.layers.settings import has_bidirectional_images


class _WatchedCapture(CudaGraphManager):
    is_capturing_mixed = False

    def capture(self, create_forward_fn: CreateForwardFn, *args: Any, **kwargs: Any) -> None:
        def create(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self.is_capturing_mixed = shape.uniform_token_count is None
            return create_forward_fn(shape)

        super().capture(create, *args, **kwargs)
        self.is_capturing_mixed = False


class TreeGraphs(ModelCudaGraphManager, _WatchedCapture):  # type: ignore[misc]
    """Tells the runner which graphs need the tree kernel. Those of plain decodes do without."""

    def __init__(self, runner: GPUModelRunner) -> None:
        stock = runner.cudagraph_manager
        assert stock
        config, mode = runner.vllm_config, stock.cudagraph_mode
        super().__init__(
            config,
            runner.device,
            mode,
            stock.decode_max_reqs,
            stock.lora_capture_cases,
            stock.varlen_decode,
        )
        supports = {
            group.backend.get_builder_cls().get_cudagraph_support(config, group.kv_cache_spec)
            for groups in runner.attn_groups
            for group in groups
        }
        if (
            mode == CUDAGraphMode.FULL_AND_PIECEWISE
            and supports == {AttentionCGSupport.ALWAYS}
            # vLLM's own drafter chooses its graphs by the target's.
            and not isinstance(runner.speculator, DraftModelSpeculator)
            # A graph would keep the mask that it was captured with, which has no image.
            and not has_bidirectional_images(config.model_config)
        ):
            self._capture_mixed_steps_whole()

    def _capture_mixed_steps_whole(self) -> None:
        whole = {
            shape: replace(
                shape, cg_mode=CUDAGraphMode.FULL, num_reqs=min(shape.num_tokens, self.max_num_reqs)
            )
            for shape in self._capture_descs.pop(CUDAGraphMode.PIECEWISE, [])
        }
        shapes = self._capture_descs.setdefault(CUDAGraphMode.FULL, [])
        # Largest first, so that the others fit in its memory.
        shapes[:] = sorted([*whole.values(), *shapes], key=lambda shape: -shape.num_tokens)
        for candidates in self._candidates.values():
            candidates[:] = [whole.get(shape, shape) for shape in candidates]
