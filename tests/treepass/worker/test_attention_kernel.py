"""The Triton kernel against dense attention: compiled on a GPU, and interpreted without one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import Step
from tests.support.chunks import DEVICE, LARGE, make_chunks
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


@given(st.integers(0, 300), st.integers(1, 300), st.integers(1, len(LARGE)))
def test_every_row_keeps_a_key_and_a_long_prefix_is_read_once(num_cached, context_len, stop):
    start = min(max(0, num_cached - context_len), stop - 1)
    num_context_rows = max(0, context_len - num_cached)
    [chunk], num_rows = make_chunks([(LARGE, context_len, start, stop, num_context_rows)], gap=0)
    num_shown = context_len + stop - count_hidden_keys(chunk)
    # The mask is aligned to the last key, so the first row has one only if each row brings one.
    assert num_shown >= num_rows
    if min(num_cached, context_len) >= len(LARGE):
        assert num_shown == context_len
