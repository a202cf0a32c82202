import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokentree.tree import TokenTree
from treepass.worker.layers.runs import SEGMENT_NODES, cut_runs

STRETCHES = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 15, 31, 32, 33, 70]))


def cut(paths):
    tree, path_rows = TokenTree.pack(paths)
    parents = np.full(len(tree), -1)
    for rows in path_rows:
        parents[rows[1:]] = rows[:-1]
    return parents, cut_runs(parents, tree.subtree_ends).tolist()


@given(st.lists(st.lists(STRETCHES, min_size=1, max_size=5), min_size=1, max_size=30))
def test_each_segment_starts_from_one_state_that_an_earlier_one_gave(paths):
    parents, runs = cut([sum(((token,) * size for token, size in path), ()) for path in paths])
    assert [node for first, end, _ in runs for node in range(first, end)] == [*range(len(parents))]
    exits = {-1}
    for first, end, exit_ in runs:
        assert first <= exit_ < end
        for start in range(first, end, SEGMENT_NODES):
            own = parents[start : min(start + SEGMENT_NODES, end)]
            [origin] = set(own[own < start])
            assert origin in (exits if start == first else {start - 1})
        exits.add(exit_)


def test_a_long_branch_is_one_run_and_short_ones_share_a_segment():
    assert cut([(token,) * 100 for token in (1, 2)])[1] == [[0, 100, 99], [100, 200, 199]]
    assert [end for _, end, _ in cut([(token,) * 5 for token in range(9)])[1]] == [30, 45]
