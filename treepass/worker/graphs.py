"""CUDA graphs of whole mixed steps, attention and the tree kernels included.

vLLM leaves attention out of the graphs of any step but a uniform decode. Launching it layer by
layer then takes a short prefill longer than its arithmetic does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from treepass.worker.whole_steps import WholeStep, WholeSteps, is_recurrent

# Larger graphs are for decisions, and each request that they have room for costs time.
_MAX_STREAM_TOKENS = 512
# Few decisions have fewer rows, or a deeper tree.
_MIN_ROWS, _STACK_DEPTH = 32, 8


@dataclass(frozen=True)
class _WholeShape(BatchExecutionDescriptor):
    """Of a hybrid's graph that takes only a `WholeStep`."""

    @property
    def step(self) -> WholeStep:
        assert self.num_reqs
        return WholeStep(self.num_tokens, self.num_reqs, _STACK_DEPTH)


class _WatchedCapture(CudaGraphManager):
    is_capturing_mixed = False
    _whole_steps: WholeSteps

    def capture(self, create_forward_fn: CreateForwardFn, *args: Any, **kwargs: Any) -> None:
        def create(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self.is_capturing_mixed = shape.uniform_token_count is None
            self._whole_steps.pretend(shape.step if isinstance(shape, _WholeShape) else None)
            return create_forward_fn(shape)

        super().capture(create, *args, **kwargs)
        self.is_capturing_mixed = False
        self._whole_steps.pretend(None)


class TreeGraphs(ModelCudaGraphManager, _WatchedCapture):  # type: ignore[misc]
    """Tells the runner which graphs need the tree kernel. Those of plain decodes do without."""

    def __init__(self, runner: GPUModelRunner, whole_steps: WholeSteps) -> None:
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
        self._whole_steps = whole_steps
        self._whole_shapes: dict[BatchExecutionDescriptor, _WholeShape] = {}
        """By the piecewise shape that each can stand in for."""
        unfit = [
            group
            for groups in runner.attn_groups
            for group in groups
            if group.backend.get_builder_cls().get_cudagraph_support(config, group.kv_cache_spec)
            != AttentionCGSupport.ALWAYS
        ]
        if (
            mode != CUDAGraphMode.FULL_AND_PIECEWISE
            # vLLM's own drafter chooses its graphs by the target's.
            or isinstance(runner.speculator, DraftModelSpeculator)
            # A graph would keep the mask that it was captured with, which has no image.
            or has_bidirectional_images(config.model_config)
        ):
            return
        if not unfit:
            self._capture_mixed_steps_whole()
        elif whole_steps.are_possible and all(map(is_recurrent, unfit)):
            self._capture_whole_steps_too()

    def dispatch(self, *args: Any, **kwargs: Any) -> BatchExecutionDescriptor:
        shape, step = super().dispatch(*args, **kwargs), self._whole_steps.step
        whole = self._whole_shapes.get(shape) if step else None
        if step and whole and all(own <= room for own, room in zip(step, whole.step, strict=True)):
            self._whole_steps.step = whole.step
            return whole
        return shape

    def _capture_mixed_steps_whole(self) -> None:
        whole = {
            shape: replace(shape, cg_mode=CUDAGraphMode.FULL, num_reqs=self._count_room(shape))
            for shape in self._capture_descs.pop(CUDAGraphMode.PIECEWISE, [])
        }
        self._add_shapes(list(whole.values()))
        for candidates in self._candidates.values():
            candidates[:] = [whole.get(shape, shape) for shape in candidates]

    def _capture_whole_steps_too(self) -> None:
        self._whole_shapes = {
            shape: _WholeShape(
                CUDAGraphMode.FULL,
                shape.num_tokens,
                self._count_decisions(shape),
                num_active_loras=shape.num_active_loras,
            )
            for shape in self._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
            if shape.num_tokens >= _MIN_ROWS
        }
        self._add_shapes(list(self._whole_shapes.values()))

    def _count_room(self, shape: BatchExecutionDescriptor) -> int:
        if shape.num_tokens > _MAX_STREAM_TOKENS:
            return self._count_decisions(shape)
        return min(shape.num_tokens, self.max_num_reqs)

    def _count_decisions(self, shape: BatchExecutionDescriptor) -> int:
        return min(shape.num_tokens // _MIN_ROWS + 1, self.max_num_reqs)

    def _add_shapes(self, added: list[BatchExecutionDescriptor]) -> None:
        shapes = self._capture_descs.setdefault(CUDAGraphMode.FULL, [])
        # Largest first, so that the others fit in its memory.
        shapes[:] = sorted([*added, *shapes], key=lambda shape: -shape.num_tokens)
