import pytest
import torch

from treepass.cpu.linear import multiply


@pytest.mark.parametrize("shape", [(0,), (1,), (4,), (2, 3), (70,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_product_is_pytorchs_for_any_number_of_strided_rows(shape, has_bias):
    torch.manual_seed(0)
    rows, weight = torch.randn(*shape, 48)[..., :24], torch.randn(10, 24)
    bias = torch.randn(10) if has_bias else None
    expected = torch.nn.functional.linear(rows, weight, bias)
    torch.testing.assert_close(multiply(rows, weight, bias), expected)
