import pytest
import torch
from torch.nn.functional import linear

from treepass.cpu.linear import pack_weights

pytestmark = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="FBGEMM is for x86"
)


def load(weight, **options):
    layer = torch.nn.Module()
    layer.weight, layer.cpu_linear = torch.nn.Parameter(weight, requires_grad=False), linear
    pack_weights(layer, **options)
    return layer


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return 0.02 * torch.randn(100, 240)


@pytest.mark.parametrize("shape", [(0,), (1,), (4,), (2, 3), (70,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_packed_product_is_float32s_for_any_number_of_strided_rows(weight, shape, has_bias):
    weight, rows = weight.bfloat16().float(), torch.randn(*shape, 480)[..., :240]
    bias = torch.randn(100) if has_bias else None
    layer = load(weight)
    assert layer.cpu_linear is not linear
    torch.testing.assert_close(layer.cpu_linear(rows, None, bias), linear(rows, weight, bias))


@pytest.mark.parametrize("scale", [1e-6, 1e9, 0])
def test_weights_beyond_the_range_of_float16_stay_as_they_are(weight, scale):
    assert load((scale * weight).bfloat16().float()).cpu_linear is linear


def test_so_do_weights_that_need_32_bits(weight):
    assert load(weight).cpu_linear is linear


@pytest.mark.parametrize(
    ("fbgemm_s", "onednn_s", "is_used"),
    [(2e-9, 1e-9, True), (1e-9, 1e-9, False), (2e-6, 1e-6, False)],
    ids=["faster", "no faster", "steps too short"],
)
def test_many_rows_go_to_onednn_where_it_pays(weight, monkeypatch, fbgemm_s, onednn_s, is_used):
    monkeypatch.setattr("treepass.cpu.linear._time_multiplication", lambda: (fbgemm_s, onednn_s))
    weight, rows = weight.bfloat16(), torch.randn(200, 480)[:, :240]
    layer = load(weight, step_s=1)
    with torch.profiler.profile() as profile:
        product = layer.cpu_linear(rows, None, None)
    assert any("mkldnn" in event.name for event in profile.events()) == is_used
    torch.testing.assert_close(product, linear(rows, weight.float()))
