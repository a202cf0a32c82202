"""Matrix products in which a draft's few rows cost little more than one."""

import torch

# Below these, PyTorch's own float32 product is faster. Above, oneDNN gains little, and the kernel
# that it keeps for every shape would fill the memory.
_ONEDNN_ROWS = range(4, 17)


def replace_products(model: torch.nn.Module) -> None:
    if torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if getattr(layer, "cpu_linear", None):
                layer.cpu_linear = multiply  # type: ignore[assignment]


def multiply(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dtype != torch.float32 or rows.shape[:-1].numel() not in _ONEDNN_ROWS:
        return torch.nn.functional.linear(rows, weight, bias)
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
