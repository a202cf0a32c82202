"""The one policy for failures that may pass, whether of a call or of some of its contexts."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from treeserve_client.wire.errors import DecisionError

Reply = TypeVar("Reply")

MAX_RETRIES = 10
_FIRST_WAIT_S, _MAX_WAIT_S = 0.5, 20
_MAX_ASKED_WAIT_S = 60


class PassingError(Exception):
    """An attempt's way to ask for another. If none is left, its `cause` is raised."""

    def __init__(self, cause: DecisionError, asked_wait_s: float = 0) -> None:
        self.cause, self.asked_wait_s = cause, asked_wait_s


async def retry(attempt: Callable[[], Awaitable[Reply]], max_retries: int = MAX_RETRIES) -> Reply:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(PassingError),
        wait=_choose_wait,
        stop=tenacity.stop_after_attempt(1 + max_retries),
        reraise=True,
    )
    try:
        return await retrying(attempt)
    except PassingError as error:
        raise error.cause from None


def _choose_wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, PassingError)
    # Random, so that callers do not all return at once.
    draw = tenacity.wait_random_exponential(_FIRST_WAIT_S, _MAX_WAIT_S)
    return min(error.asked_wait_s, _MAX_ASKED_WAIT_S) + draw(state)
