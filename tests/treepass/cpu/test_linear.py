import pytest
import torch
from torch.nn.functional import linear

from treepass.cpu.linear import pack_weights
from treepass.cpu.products import BFLOAT16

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


def measure_error(layer, weight, num_rows):
    """Relative, for rows with one channel far larger than the others."""
    rows = torch.randn(num_rows, weight.shape[1]) * torch.logspace(-3, 3, num_rows)[:, None]
    rows[:, 5] *= 30
    exact = linear(rows, weight)
    return ((layer.cpu_linear(rows, None, None) - exact).norm(dim=1) / exact.norm(dim=1)).max()


@pytest.fixture
def wide_weight():
    torch.manual_seed(0)
    return (0.02 * torch.randn(512, 384)).bfloat16().float()


@pytest.mark.parametrize("num_rows", [1, 40])
def test_int8_survives_an_outlying_channel_and_rows_of_any_size(wide_weight, num_rows):
    layer = load(wide_weight.clone(), arithmetic="int8")
    assert 1e-3 < measure_error(layer, wide_weight, num_rows) < 0.03
    assert not layer.cpu_linear(torch.zeros(2, 384), None, None).any()


@pytest.fixture
def bfloat16(monkeypatch):
    """oneDNN refuses it on a processor without AVX-512, where this rounds alike."""
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        plain = BFLOAT16._replace(
            pack=torch.Tensor.bfloat16, multiply=lambda rows, w: linear(rows.bfloat16(), w).float()
        )
        monkeypatch.setattr("treepass.cpu.linear.BFLOAT16", plain)


def test_bfloat16_rounds_a_prefill_and_leaves_a_decode_exact(wide_weight, bfloat16):
    layer = load(wide_weight.clone(), arithmetic="bfloat16")
    assert 1e-4 < measure_error(layer, wide_weight, 40) < 0.01
    assert measure_error(layer, wide_weight, 7) < 1e-5


def test_without_room_for_two_copies_it_rounds_both(wide_weight, bfloat16, monkeypatch):
    monkeypatch.setattr("treepass.cpu.linear.measure_free_memory", lambda: 0)
    layer = load(wide_weight.clone(), arithmetic="bfloat16")
    assert 1e-4 < measure_error(layer, wide_weight, 1) < 0.01


def test_a_gate_and_a_float16_checkpoint_are_not_rounded(wide_weight):
    for weight in (wide_weight[:256], (1.01 * wide_weight).half().float()):
        assert measure_error(load(weight.clone(), arithmetic="bfloat16"), weight, 40) < 1e-5
