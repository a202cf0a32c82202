"""The tables' values are from TensorRT-LLM's tests of explicit draft tokens (Apache-2.0)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speculative.validation import accept
from tokentree.tree import TokenTree

PACKINGS = [
    (["0123"], 0, "0123", [0, 1, 2, 3], ["0123"], "1000 1100 1110 1111"),
    (["0123", "0234"], 0, "0123234", [0, 1, 2, 3, 1, 2, 3], ["0123", "0456"], None),
    (
        ["0123", "0162", "0562"],
        10,
        "012362562",
        [10, 11, 12, 13, 12, 13, 11, 12, 13],
        ["0123", "0145", "0678"],
        "100000000 110000000 111000000 111100000 110010000 110011000 100000100 100000110 100000111",
    ),
    (
        ["0123", "0124"],
        0,
        "01234",
        [0, 1, 2, 3, 3],
        ["0123", "0124"],
        "10000 11000 11100 11110 11101",
    ),
]
ACCEPTANCES = [
    ("how things", ["how do ", "how are", "however", "hello w"], 0, 4, "ow t"),
    ("however you", ["how do ", "how tho", "however", "hello w"], 2, 7, "owever "),
    ("how things", ["heruist", "habit i", "handove", "hammer "], 0, 1, "o"),
]
path_lists = st.lists(st.lists(st.integers(0, 2), max_size=12), min_size=1, max_size=12)


def digits(text):
    return [int(digit) for digit in text]


def follow(paths, target):
    """The choices of a target that is set on one text."""
    return [list(target[: len(path) + 1]) for path in paths]


@pytest.mark.parametrize(("paths", "base", "tokens", "positions", "indices", "mask"), PACKINGS)
def test_expected_packings(paths, base, tokens, positions, indices, mask):
    tree, path_rows = TokenTree.pack(map(digits, paths))
    assert tree.tokens.tolist() == digits(tokens)
    assert (base + tree.depths).tolist() == positions
    assert path_rows == list(map(digits, indices))
    if mask:
        assert tree.mask().tolist() == list(map(digits, mask.split()))


@pytest.mark.parametrize(("target", "paths", "best_path", "length", "emits"), ACCEPTANCES)
def test_expected_acceptances(target, paths, best_path, length, emits):
    paths = [path.encode() for path in paths]
    best, tokens = accept(paths, follow(paths, target.encode()))
    assert (best, len(tokens) - 1) == (best_path, length)
    assert bytes(tokens[1:]).decode() == emits


@given(path_lists, st.lists(st.integers(0, 2), min_size=13, max_size=13))
def test_the_first_longest_agreement_wins(paths, target):
    best, tokens = accept(paths, follow(paths, target))
    lengths = [max(n for n in range(len(p) + 1) if p[:n] == target[:n]) for p in paths]
    assert best == lengths.index(max(lengths))
    assert tokens == target[: max(lengths) + 1]
    assert paths[best][: max(lengths)] == tokens[:-1]
