"""What a CUDA graph is to a GPU: a third of a small model's pass is Python between operators."""

import warnings
from typing import Any

import torch

from tokentree.log import logger

_MAX_ROWS = 16


class TracedForward:
    """Stands in for the `forward` of a model without recurrent state, whose passes can repeat.

    A trace misses whatever the model decides in Python. So the first pass of each size is run
    both ways, and the trace is dropped if they differ.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._eager = model, model.forward
        self._trace: Any = None
        self._checked_sizes: set[int] = set()

    def __call__(self, **inputs: Any) -> Any:
        size = len(inputs["positions"])
        if size in self._checked_sizes:
            return self._replay(inputs)
        if size > _MAX_ROWS:
            return self._eager(**inputs)
        try:
            self._trace = self._trace or self._record(inputs)
            replayed = self._replay(inputs)
            torch.testing.assert_close(replayed, self._eager(**inputs), rtol=0, atol=0)
        except Exception as error:
            logger.info("Drafting without a trace (%s).", type(error).__name__)
            self._model.forward = self._eager
            return self._eager(**inputs)
        self._checked_sizes.add(size)
        return replayed

    def _record(self, inputs: dict[str, Any]) -> Any:
        def forward(input_ids: torch.Tensor, positions: torch.Tensor) -> Any:
            return self._eager(**inputs | {"input_ids": input_ids, "positions": positions})

        owner = torch.nn.Module()  # a trace may use only the weights of its own module
        owner.model, owner.forward = self._model, forward
        with warnings.catch_warnings(action="ignore"):
            example = inputs["input_ids"], inputs["positions"]
            return torch.jit.trace(owner, example, check_trace=False)

    def _replay(self, inputs: dict[str, Any]) -> Any:
        # The optimiser would spend the first calls on profiling and compiling.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self._trace(inputs["input_ids"], inputs["positions"])
