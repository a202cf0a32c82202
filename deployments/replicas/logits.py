import asyncio

from ray import ObjectRef
from ray.exceptions import RayError

from treeserve_client.wire.errors import InvalidRequestError

_FETCH_TIMEOUT_S = 10


async def fetch_logits(draft_logits: object) -> object:
    """A reference passes through the router unread, and is fetched here, once."""
    if not isinstance(draft_logits, ObjectRef):
        return draft_logits
    try:
        async with asyncio.timeout(_FETCH_TIMEOUT_S):
            return await draft_logits
    except TimeoutError:
        raise InvalidRequestError(
            f"draft_logits: the reference gave nothing in {_FETCH_TIMEOUT_S} s"
        ) from None
    except RayError as error:
        raise InvalidRequestError(
            f"draft_logits: the reference has expired or failed ({type(error).__name__})"
        ) from None
