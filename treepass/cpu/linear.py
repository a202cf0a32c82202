"""Matrix products in which a draft's few rows cost little more than one."""

import torch

# PyTorch's own float32 product is the fastest up to here, and then takes twice as long.
_MAX_PLAIN_ROWS = 3


def replace_products(model: torch.nn.Module) -> None:
    if torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if getattr(layer, "cpu_linear", None):
                layer.cpu_linear = multiply  # type: ignore[assignment]


def multiply(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dtype != torch.float32 or rows.shape[:-1].numel() <= _MAX_PLAIN_ROWS:
        return torch.nn.functional.linear(rows, weight, bias)
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
