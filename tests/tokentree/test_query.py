import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokentree.query import Fork, TreeQuery

tokens = st.lists(st.integers(0, 3), min_size=1, max_size=6).map(tuple)
queries = st.lists(st.builds(Fork, tokens, tokens), min_size=1, max_size=20).map(TreeQuery)


@given(queries)
def test_a_fork_is_read_at_its_last_token(query):
    mask = query.tree.mask()
    for fork, row in zip(query.forks, query.fork_rows, strict=True):
        assert tuple(query.tree.tokens[mask[row]]) == fork.path


@given(queries, st.integers(6, 40))
def test_parts_fit_and_hold_every_fork_in_order(query, max_rows):
    parts = query.split(max_rows)
    assert all(len(part.tree) <= max_rows for part in parts)
    assert tuple(fork for part in parts for fork in part.forks) == query.forks


def test_a_path_longer_than_a_part_is_refused():
    with pytest.raises(ValueError, match="3 tokens does not fit 2 rows"):
        TreeQuery([Fork((1, 2, 3), (4,))]).split(2)


@pytest.mark.parametrize("forks", [[], [Fork((), (1,))], [Fork((1,), ())]])
def test_empty_queries_are_refused(forks):
    with pytest.raises(ValueError, match="needs forks"):
        TreeQuery(forks)
