import math

import numpy as np

from speculative import DraftRequest, Sampling
from speculative.proposal import propose


def request(**keys):
    return DraftRequest(
        "", np.zeros(3, np.int32), Sampling(0, temperature=0), 2, vocab_size=10, **keys
    )


def logs(*steps):
    return [{token: math.log(p) for token, p in step.items()} for step in steps]


def test_further_paths_go_where_the_drafter_is_least_sure():
    steps = logs({1: 0.9, 2: 0.06, 3: 0.04}, {4: 0.4, 11: 0.3, 5: 0.2, 6: 0.1})
    draft = propose(request(paths=4), [1, 4], steps)
    paths = [draft.tree.tokens[rows].tolist() for rows in draft.path_rows]
    assert paths == [[1, 4], [1, 5], [1, 6], [2]]


def test_padding_ids_become_token_zero_in_the_draft_and_its_distribution():
    draft = propose(request(with_distribution=True), [11], logs({11: 0.75, 2: 0.25}))
    assert draft.tree.tokens.tolist() == [0]
    assert draft.distribution.token_ids.tolist() == [[0, 2]]


def test_a_draft_ends_where_its_distribution_is_not_whole():
    draft = propose(request(with_distribution=True), [1, 2], logs({1: 1.0}, {2: 0.5, 3: 0.4}))
    assert draft.tree.tokens.tolist() == [1]
