"""Which keys the attention backend is shown."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.chunks import LARGE, make_chunks
from treepass.worker.layers.tiles import count_hidden_keys, find_gaps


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


def test_a_gap_is_the_longest_run_that_a_row_cannot_see_and_later_rows_cannot_either():
    mask = LARGE.mask()
    for row, (start, length) in enumerate(zip(*find_gaps(LARGE), strict=True)):
        assert not mask[row:, start : start + length].any()
        unseen = "".join("x" if sees else "." for sees in mask[row, :row])
        assert length == max(map(len, unseen.split("x")))
