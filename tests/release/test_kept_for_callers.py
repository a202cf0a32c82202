"""Public code that the product itself no longer calls."""

import numpy as np
import pytest

import speculative
from tokentree import TokenTree


@pytest.mark.parametrize("size", [0, 31, 32, 33, 70])
def test_a_packed_mask_holds_the_mask_in_words(size):
    tree, _ = TokenTree.pack([range(size // 2), range(100, 100 + size - size // 2)])
    words, columns = tree.packed_mask(), np.arange(size)
    assert words.shape == (size, -(-size // 32))
    assert np.array_equal(words[:, columns // 32] >> columns % 32 & 1, tree.mask())


def test_ask_is_the_class_that_replaced_it():
    assert speculative.Ask is speculative.DraftRequest
