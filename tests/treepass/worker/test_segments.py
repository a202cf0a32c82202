import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokentree.tree import TokenTree
from treepass.worker.layers.segments import SEGMENT_NODES, cut_tree

STRETCHES = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 15, 31, 32, 33, 70]))


def cut(paths):
    tree, path_rows = TokenTree.pack(paths)
    parents = np.full(len(tree), -1)
    for rows in path_rows:
        parents[rows[1:]] = rows[:-1]
    return parents, cut_tree(parents, tree.subtree_ends).tolist()


@given(st.lists(st.lists(STRETCHES, min_size=1, max_size=5), min_size=1, max_size=30))
def test_each_segment_starts_from_one_state_that_an_earlier_one_gave(paths):
    parents, segments = cut([sum(((token,) * n for token, n in path), ()) for path in paths])
    origins, stop = {-1}, 0
    exits = set(origins)
    for start, end, exit_ in segments:
        assert start == stop <= exit_ < end
        stop = min(start + SEGMENT_NODES, end)
        [origin] = {parent for parent in parents[start:stop] if parent < start}
        assert origin in origins
        # Inside a run, the state stays in registers and nothing else may need it.
        exits |= {exit_} if stop == end else set()
        origins = exits if stop == end else {stop - 1}
    assert stop == len(parents)


def test_a_long_branch_is_one_run_and_short_ones_share_a_segment():
    first, second = [[0, 40, 39], [32, 40, 39]], [[40, 80, 79], [72, 80, 79]]
    assert cut([(token,) * 40 for token in (1, 2)])[1] == first + second
    assert cut([(token,) * 5 for token in range(9)])[1] == [[0, 30, 29], [30, 45, 44]]
