"""HTTP bodies, in and out."""

import asyncio
import json
from collections.abc import Mapping

from fastapi import Request, Response
from pydantic import BaseModel
from starlette._utils import get_route_path
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from deployments.formats import systemone
from deployments.http.compression import COMPRESSIONS, decompress
from treeserve_client.wire.errors import (
    BodyTimeoutError,
    BodyTooLargeError,
    DecisionError,
    InvalidRequestError,
)
from treeserve_client.wire.limits import MAX_BODY_BYTES

_MAX_SILENCE_S, _MAX_UPLOAD_S = 15, 600


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def read_body(request: Request, takes_form: bool = False) -> bytes | bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body = await _receive(request)
    if is_form(request) and not takes_form:
        raise InvalidRequestError("the body must be JSON, with any image as a data: URL")
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding not in COMPRESSIONS:  # some callers name a character set there
        return body
    plain = await asyncio.to_thread(decompress, bytes(body), encoding, MAX_BODY_BYTES + 1)
    _check_size(len(plain))
    return plain


def send(
    content: BaseModel | Mapping[str, object],
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    text = content.model_dump_json() if isinstance(content, BaseModel) else json.dumps(content)
    return Response(text, status, headers, media_type="application/json")


def send_error(error: DecisionError, scope: Scope) -> Response:
    """In the shape that the route's clients expect."""
    if get_route_path(scope) == systemone.PATH:
        return send(systemone.describe_error(error), error.code, error.headers)
    return send(error.to_response(), error.code, error.headers)


async def _receive(request: Request) -> bytearray:
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_MAX_UPLOAD_S), asyncio.timeout(_MAX_SILENCE_S) as silence:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
                silence.reschedule(loop.time() + _MAX_SILENCE_S)
    except TimeoutError:
        raise BodyTimeoutError(
            f"the body stopped after {len(body):,} bytes; it may pause for {_MAX_SILENCE_S} s,"
            f" and take {_MAX_UPLOAD_S} s in all"
        ) from None
    except ClientDisconnect:
        raise InvalidRequestError("the connection closed in the middle of the body") from None
    return body


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise BodyTooLargeError(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
