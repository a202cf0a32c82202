"""Reads hidden states between a model's layers, and skips the layers that a step does not need.

A compiled model or a CUDA graph can do neither, so such a step runs the model's plain Python.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu import model_runner

from treepass.messages.payload import Reads
from treepass.patches import patching, wrap
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.eager import EagerKernels


class Taps:
    def __init__(self, model: nn.Module, num_layers: int, width: int) -> None:
        self.layers, self._width = _find_layers(model, num_layers), width
        """Empty if the model has no plain list of them."""
        self._eager_kernels = EagerKernels(model)
        self._is_tapped = False
        self._depth = num_layers
        self._chunks: list[tuple[TreeChunk, Reads]] = []
        self._last_output: object = None
        wrap(model_runner, "dispatch_cg_and_sync_dp", self._dispatch)
        wrap(model_runner, "set_forward_context", self._enter_forward)

    def begin_step(self, requests: Sequence[TreeRequest | None]) -> None:
        """With None for each request that has no tree."""
        self._is_tapped = any(own and _has_taps(own) for own in requests)
        if self._is_tapped:
            self._depth = max((own and own.num_layers) or len(self.layers) for own in requests)

    def prepare(self, chunks: Sequence[TreeChunk]) -> None:
        pairs = ((chunk, chunk.request.wanted) for chunk in chunks if self._is_tapped)
        self._chunks = [(chunk, wanted) for chunk, wanted in pairs if isinstance(wanted, Reads)]

    def _dispatch(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        kwargs["need_eager"] = self._is_tapped or kwargs.get("need_eager", False)
        return stock(*args, **kwargs)

    def _enter_forward(
        self, stock: Callable[..., AbstractContextManager[None]], *args: Any, **kwargs: Any
    ) -> AbstractContextManager[None]:
        if not self._is_tapped:
            return stock(*args, **kwargs)
        return self._tapping(stock(*args, **kwargs | {"skip_compiled": True}))

    @contextmanager
    def _tapping(self, forward_context: AbstractContextManager[None]) -> Iterator[None]:
        with forward_context, self._eager_kernels.use(), ExitStack() as changes:
            for number, layer in enumerate(self.layers, 1):
                if number <= self._depth:
                    changes.enter_context(layer.register_forward_hook(partial(self._read, number)))
                else:
                    changes.enter_context(patching(layer, "forward", self._skip))
            yield
        self._is_tapped, self._chunks, self._last_output = False, [], None

    def _skip(self, *_args: object, **_kwargs: object) -> object:
        return self._last_output

    def _read(self, number: int, layer: nn.Module, _inputs: object, output: Any) -> None:
        self._last_output = output
        places = [(chunk, reads, _select(chunk, reads, number)) for chunk, reads in self._chunks]
        if not (places := [place for place in places if len(place[2])]):
            return
        rows = [reads.tap_rows[own] + chunk.batch_row - chunk.start for chunk, reads, own in places]
        selected = [own for *_, own in places]
        device = (output if isinstance(output, Tensor) else output[0]).device
        indices = np.stack([np.concatenate(rows), np.concatenate(selected)])
        batch_rows, slots = async_tensor_h2d(indices, device, torch.int64)
        states, sizes = _gather(layer, output, batch_rows), [len(own) for own in selected]
        for (chunk, reads, _), own, part in zip(
            places, slots.split(sizes), states.split(sizes), strict=True
        ):
            request = chunk.request
            if request.states is None:
                request.states = part.new_full((len(reads.tap_rows), self._width), torch.nan)
            request.states[own] = part


def _has_taps(request: TreeRequest) -> bool:
    return isinstance(request.wanted, Reads) and len(request.wanted.tap_rows) > 0


def _select(chunk: TreeChunk, reads: Reads, layer: int) -> np.ndarray:
    is_in_chunk = (chunk.start <= reads.tap_rows) & (reads.tap_rows < chunk.stop)
    return np.flatnonzero(is_in_chunk & (reads.tap_layers == layer))


def _gather(layer: nn.Module, output: Tensor | Sequence[Any], rows: Tensor) -> Tensor:
    """Most of vLLM's layers leave it to the next to add their output to the residual stream."""
    first, *others = [output] if isinstance(output, Tensor) else output[:2]
    if hasattr(layer, "residual_multiplier"):  # Granite's have added it already
        others = []
    terms = [first, *(own for own in others if getattr(own, "shape", None) == first.shape)]
    states = torch.stack([own.flatten(0, -2)[rows].float() for own in terms]).sum(0)
    return nn.functional.rms_norm(states, states.shape[-1:], eps=1e-12)


def _find_layers(model: Any, num_layers: int) -> list[nn.Module]:
    has_towers: bool = supports_multimodal(model)
    text_model = model.get_language_model() if has_towers else model
    lists = (own for own in text_model.modules() if isinstance(own, nn.ModuleList))
    return next((list(own) for own in lists if len(own) == num_layers), [])
