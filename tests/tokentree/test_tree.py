import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokentree.tree import TokenTree

path_lists = st.lists(st.lists(st.integers(0, 3), max_size=6).map(tuple), max_size=12)


def test_shared_prefixes_are_merged_depth_first():
    tree, rows = TokenTree.pack([(7, 8, 9), (5,), (7, 6), (7, 8)])
    assert tree.tokens.tolist() == [7, 8, 9, 6, 5]
    assert tree.depths.tolist() == [0, 1, 2, 1, 0]
    assert tree.subtree_ends.tolist() == [4, 3, 3, 4, 5]
    assert rows == [[0, 1, 2], [4], [0, 3], [0, 1]]


@given(path_lists)
def test_there_is_one_row_for_each_distinct_prefix(paths):
    tree, _ = TokenTree.pack(paths)
    assert len(tree) == len({path[: i + 1] for path in paths for i in range(len(path))})


@given(path_lists)
def test_each_row_sees_exactly_its_own_path(paths):
    tree, path_rows = TokenTree.pack(paths)
    mask = tree.mask()
    for path, rows in zip(paths, path_rows, strict=True):
        assert tuple(tree.tokens[rows]) == path
        for depth, row in enumerate(rows):
            assert tree.depths[row] == depth
            assert np.flatnonzero(mask[row]).tolist() == rows[: depth + 1]


@given(path_lists, st.data())
def test_the_mask_of_a_chunk_is_a_slice_of_the_whole(paths, data):
    tree, _ = TokenTree.pack(paths)
    stop = data.draw(st.integers(0, len(tree)))
    start = data.draw(st.integers(0, stop))
    np.testing.assert_array_equal(tree.mask(start, stop), tree.mask()[start:stop, :stop])
