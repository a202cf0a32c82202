"""Loads a 16-bit checkpoint into a float32 model without ever holding it in 32 bits, or twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from treepass.patches import patching


@contextmanager
def loading_narrow_weights() -> Iterator[None]:
    """Linear layers keep the checkpoint's type, until `pack_weights` takes them one by one."""
    stock_create = BaseModelLoader.create_model

    def create(*args: Any, **kwargs: Any) -> torch.nn.Module:
        model = stock_create(*args, **kwargs)
        for layer in model.modules():
            if (
                isinstance(layer, LinearBase)
                and type(layer.quant_method) is UnquantizedLinearMethod
            ):
                weight: Any = layer.weight
                if weight.dim() == 2:
                    weight.weight_loader = _NarrowLoader(weight.weight_loader)
        return model

    with (
        patching(BaseModelLoader, "create_model", create),
        # A mapped file's pages would count as ours until it was closed.
        patching(weight_utils, "safe_open", partial(safe_open, backend="pread")),
    ):
        yield


class _NarrowLoader:
    def __init__(self, stock: Callable[..., None]) -> None:
        self._stock, self._is_empty = stock, True

    def __call__(
        self, weight: torch.Tensor, loaded: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_empty and loaded.dtype in (torch.bfloat16, torch.float16):
            weight.data = torch.empty(weight.shape, dtype=loaded.dtype)
        elif loaded.dtype != weight.dtype:  # the parts of a fused weight differ
            weight.data = weight.float()
        self._is_empty = False
        self._stock(weight, loaded, *args, **kwargs)
