"""HTTP calls to a server, with retries and typed errors."""

import json
import os
import random
from collections.abc import Mapping
from typing import Any, TypeVar

import httpx
import tenacity
from pydantic import BaseModel, ValidationError

from treeserve_client.wire.errors import (
    SHOULD_RETRY_HEADER,
    BodyTooLargeError,
    DecisionError,
    ErrorResponse,
    NotFoundError,
    UnavailableError,
    quote,
)
from treeserve_client.wire.limits import MAX_BODY_BYTES
from treeserve_client.wire.response import DecisionResponse

Reply = TypeVar("Reply", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_RETRIES = 10
_PASSING_CODES = (408, 429, 503)
_PROXY_CODES = (500, 502)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_FIRST_WAIT_S, _MAX_WAIT_S = 0.5, 20
_MAX_RETRY_AFTER_S = 60


class Connection:
    def __init__(
        self, url: str, api_key: str | None = None, max_retries: int = MAX_RETRIES
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"the URL {quote(url)} must begin with http:// or https://")
        key = (api_key or os.environ.get("TREESERVE_API_KEY", "")).strip()
        try:
            self._http = httpx.AsyncClient(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
                # The server has the deadline.
                timeout=httpx.Timeout(None, connect=10),
            )
        except httpx.InvalidURL as error:
            raise ValueError(f"the URL {quote(url)} is not valid: {error}") from None
        self.max_retries = max_retries
        self._has_answered = False

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        return await self._post("/v1/decision", request, DecisionResponse)

    async def close(self) -> None:
        await self._http.aclose()

    async def _post(self, path: str, request: Mapping[str, Any], kind: type[Reply]) -> Reply:
        body = json.dumps(request).encode()
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLargeError(
                f"the request would have {len(body):,} bytes; the limit is {MAX_BODY_BYTES:,}"
            )
        response = await self._call("POST", path, body)
        try:
            return kind.model_validate_json(response.content)
        except ValidationError:
            raise DecisionError(f"{response.url} does not answer as treeserve does") from None

    async def _call(self, method: str, path: str, body: bytes | None = None) -> httpx.Response:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(_may_pass) | tenacity.retry_if_exception(self._was_cut),
            wait=_choose_wait,
            stop=tenacity.stop_after_attempt(1 + self.max_retries),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            response: httpx.Response = await retrying(
                self._http.request, method, path, content=body
            )
        except httpx.TransportError as error:
            raise UnavailableError(f"cannot reach {self._http.base_url}: {error}") from None
        if response.is_success:
            self._has_answered = True
            return response
        foreign = f"{response.url} answered {response.status_code}: {quote(response.text)}"
        raise DecisionError.of(response.status_code, _find_message(response) or foreign)

    def _was_cut(self, error: BaseException) -> bool:
        """A server that was there may be restarting. One that never was is a wrong URL."""
        is_refused = isinstance(error, httpx.ConnectError)
        return self._has_answered if is_refused else isinstance(error, _DROPPED)


def check_model(request: Mapping[str, Any], response: DecisionResponse) -> None:
    """A server without adapters ignores `model`, for the sake of other SDKs' requests."""
    name = request.get("model")
    if name and "target" in response.weights and response.model != name:
        raise NotFoundError(
            f"the model {quote(name)} does not exist; {quote(response.model)} would answer"
        )


def draw_wait(num_tries: int) -> float:
    """Its bound doubles with each try. It is random, so that callers do not all return at once."""
    return random.uniform(0, min(_MAX_WAIT_S, _FIRST_WAIT_S * 2 ** min(num_tries - 1, 16)))


def _may_pass(response: httpx.Response) -> bool:
    if response.headers.get(SHOULD_RETRY_HEADER) == "false":
        return False
    # An error that is not in our format comes from a proxy, whose router has died.
    is_proxys = response.status_code in _PROXY_CODES and _find_message(response) is None
    return is_proxys or response.status_code in _PASSING_CODES


def _find_message(response: httpx.Response) -> str | None:
    try:
        return ErrorResponse.model_validate_json(response.content).error.message
    except ValidationError:
        return None


def _choose_wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    asked = "" if state.outcome.failed else state.outcome.result().headers.get("retry-after", "")
    least = min(int(asked), _MAX_RETRY_AFTER_S) if asked.isdecimal() else 0
    return least + draw_wait(state.attempt_number)
