"""The Triton kernel against dense attention: compiled on a GPU, and interpreted without one."""

import pytest
import torch

from tests.support.attention import Step
from tests.support.chunks import DEVICE
from tests.support.engines import HAS_GPU
from treepass.worker.layers.settings import AttentionSettings
from treepass.worker.layers.tiles import count_hidden_keys

pytestmark = pytest.mark.gpu
PER_HEAD = torch.tensor([0.1, 3.0, 0.02, 0.5], device=DEVICE)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs bfloat16")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
)
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 64, 16, False), (6, 2, 80, 48, True), (4, 1, 128, 64, True), (1, 1, 512, 32, False)],
)
def test_tree_rows_equal_dense_attention_and_others_are_untouched(dtype, shape):
    Step(dtype, *shape).assert_kernel_is_exact()


FEATURES = {
    "plain": {},
    "soft cap": {"soft_cap": 2.0},
    "sinks": {"sinks": PER_HEAD.bfloat16()},
    "e4m3": {"fp8_dtype": torch.float8_e4m3fn},
    "e5m2": {"fp8_dtype": torch.float8_e5m2},
    "window": {"window": 24},
    "window shorter than a path": {"window": 3},
    "chunks": {"chunk_size": 18},
    "ALiBi": {"alibi_slopes": PER_HEAD},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_equals_dense_attention(feature):
    settings = AttentionSettings(1.0, **FEATURES[feature])
    Step(settings=settings, is_query_fp8=feature == "e4m3").assert_kernel_is_exact()


@pytest.mark.parametrize("feature", ["plain", "soft cap", "sinks", "e4m3"])
def test_the_latest_keys_are_added_to_the_older_ones(feature):
    step = Step(settings=AttentionSettings(1.0, **FEATURES[feature]))
    log_sums = torch.full((step.num_heads, len(step.query)), torch.nan, device=DEVICE)
    assert {count_hidden_keys(chunk) > 0 for chunk in step.chunks} == {False, True}
    for chunk, nodes, rows in step.list_rows(has_context_rows=True):
        output, sums = step.attend_densely(chunk, nodes, count_hidden_keys(chunk))
        if not count_hidden_keys(chunk):
            output[nodes >= 0] = 7  # as the backend knows no tree
        step.output[rows], log_sums[:, rows] = output.float(), sums.float()
    step.assert_kernel_is_exact(log_sums)


@pytest.mark.parametrize("feature", ["plain", "sinks"])
def test_a_row_whose_keys_were_all_hidden_is_computed_whole(feature):
    step = Step(settings=AttentionSettings(1.0, **FEATURES[feature]))
    log_sums = torch.full((step.num_heads, len(step.query)), torch.nan, device=DEVICE)
    for chunk, nodes, rows in step.list_rows(has_context_rows=True):
        output, sums = step.attend_densely(chunk, nodes, chunk.stop)
        is_blind = (chunk.request.context_len + nodes < chunk.stop).to(DEVICE)
        output[is_blind], sums[:, is_blind] = torch.nan, torch.nan
        step.output[rows], log_sums[:, rows] = output.float(), sums.float()
    assert step.output.isnan().any()
    step.assert_kernel_is_exact(log_sums, may_hide_all=True)
