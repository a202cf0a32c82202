"""Fast kernels for the steps in which a compiled model runs as plain Python."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from vllm import ir
from vllm.config.kernel import IrOpPriorityConfig
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation
from vllm.platforms import current_platform

from treepass.patches import patching


class EagerKernels:
    """Such a model leaves its norms and activations for the compiler to fuse.

    Without that, each takes several passes over its rows. vLLM's own kernels take one.
    """

    def __init__(self, model: nn.Module) -> None:
        self._activations = [
            module
            for module in model.modules()
            if isinstance(module, CustomOp) and module.__module__ == activation.__name__
        ]

    @contextmanager
    def use(self) -> Iterator[None]:
        with ExitStack() as changes:
            if current_platform.is_cuda():
                priorities = IrOpPriorityConfig.with_default(
                    ["vllm_c", "native"], gelu_and_mul_sparse=["triton", "native"]
                )
                changes.enter_context(priorities.set_priority())
                changes.enter_context(ir.enable_torch_wrap(False))
                for module in self._activations:
                    changes.enter_context(patching(module, "forward", module.forward_cuda))
            yield
