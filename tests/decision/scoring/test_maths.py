"""From log-probabilities to probabilities to answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decision.answers.aggregate import choose, quantile
from decision.schema.field import Field
from decision.scoring.trie import Forest, GreedyWalk, IndistinctValuesError, Node, ValueTrie
from tests.support.hashes import HashScorer
from tests.support.replay import replay

ROOT, END = 9, 8
paths = st.lists(st.integers(0, 3), max_size=4).map(lambda tokens: (ROOT, *tokens, END))
value_paths = st.lists(paths, min_size=1, max_size=12, unique=True)
next_logprobs = HashScorer().next_logprobs


def read(fork):
    return next_logprobs(list(fork.path))[list(fork.choices)]


def by_definition(paths):
    trace = {"prompt_token_ids": [], "paths": dict(enumerate(map(list, paths)))}
    return [probability for _, probability in sorted(replay(trace, next_logprobs).items())]


@given(st.lists(value_paths, max_size=4))
def test_a_forest_gives_each_field_the_product_of_softmaxes_along_its_paths(fields):
    forest = Forest([ValueTrie(paths) for paths in fields])
    weights = forest.weigh(np.concatenate([[], *map(read, forest.forks)]))
    for paths, (probabilities, label_mass) in zip(fields, weights, strict=True):
        assert probabilities == pytest.approx(by_definition(paths))
        assert sum(probabilities) == pytest.approx(1)
        first_forks = [node.fork for node in ValueTrie(paths).nodes[:1]]
        assert [label_mass] == (
            [pytest.approx(np.exp(read(f)).sum()) for f in first_forks] or [None]
        )


@given(value_paths)
def test_a_greedy_walk_reports_its_values_exact_probability(paths):
    walk = GreedyWalk(ValueTrie(paths).root)
    while isinstance(walk.position, Node):
        walk.advance(read(walk.position.fork))
    assert walk.probability == pytest.approx(by_definition(paths)[walk.position])


def test_a_greedy_tie_goes_to_the_first_listed():
    walk = GreedyWalk(ValueTrie([(ROOT, 5), (ROOT, 1)]).root)
    walk.advance(np.array([-1.0, -1.0]))
    assert walk.position == 0


def test_scores_far_below_zero_do_not_underflow():
    [(probabilities, _)] = Forest([ValueTrie([(ROOT, 1), (ROOT, 2)])]).weigh(np.array([-2e3, -2e3]))
    assert probabilities == pytest.approx([0.5, 0.5])


def test_a_path_that_begins_another_is_refused():
    with pytest.raises(IndistinctValuesError):
        ValueTrie([(ROOT, 1, 2), (ROOT, 1)])


@pytest.mark.parametrize(
    ("aggregate", "values", "probabilities", "expected"),
    [
        ("mode", [3, 1, 2], [0.4, 0.4, 0.2], 3),
        ("median", [3, 1, 2], [0.45, 0.35, 0.2], 2),
        ("median", [1, 2, 3, 4], [0.1, 0.35, 0.05, 0.5], 3),
        ("mean", [0, 1, 10], [0.6, 0.0, 0.4], 1),
        ("mean", [2, 1], [0.5, 0.5], 2),
        ("mean", [7], [1.0], 7),
    ],
)
def test_aggregates(aggregate, values, probabilities, expected):
    field = Field(("f",), tuple(map(str, values)), aggregate=aggregate)
    assert values[choose(field, probabilities)] == expected


@given(st.dictionaries(st.integers(-50, 50), st.integers(1, 20), min_size=1), st.integers(1, 9))
def test_a_quantile_is_the_first_value_to_reach_its_level(counts, tenths):
    total = sum(counts.values())
    field = Field(("f",), tuple(map(str, counts)))
    index = quantile(field, [count / total for count in counts.values()], tenths / 10)
    reaches = [v for v in counts if 10 * sum(counts[u] for u in counts if u <= v) >= tenths * total]
    assert field.values[index] == min(reaches)
