from contextlib import ExitStack

import pytest

from deployments.router.admission import MAX_REQUESTS, TokenQueue
from treeserve_client.wire.errors import InvalidRequestError, OverloadedError


def test_the_queue_is_bounded_in_tokens_and_empties_after_a_refusal():
    sizes = []
    queue = TokenQueue(100, sizes.append)
    with queue.enter(60) as first:
        with pytest.raises(OverloadedError, match="limit of 100"), queue.enter(10) as second:
            second.resize(41)
        first.resize(20)
        with queue.enter(80):
            assert sizes[-1] == 100
    assert sizes[-1] == 0


def test_an_estimate_above_the_limit_still_enters_an_empty_queue():
    with TokenQueue(100, lambda _: None).enter(500) as slot:
        assert slot.num_tokens == 100


def test_the_number_of_requests_is_bounded_too():
    queue = TokenQueue(100, lambda _: None)
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(queue.enter(0))
        with pytest.raises(OverloadedError, match="2,048 requests"):
            stack.enter_context(queue.enter(0))


def test_a_request_that_could_never_fit_is_not_told_to_try_again():
    with TokenQueue(100, lambda _: None).enter(0) as slot, pytest.raises(InvalidRequestError):
        slot.resize(101)
