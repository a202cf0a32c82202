"""HTTP calls to a server, with typed errors."""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from treeserve_client.backend import Backend
from treeserve_client.retries import MAX_RETRIES, PassingError, retry
from treeserve_client.wire.embeddings import EmbeddingResponse
from treeserve_client.wire.errors import (
    SHOULD_RETRY_HEADER,
    BodyTooLargeError,
    DecisionError,
    ErrorResponse,
    NoEmbedderError,
    UnavailableError,
    quote,
)
from treeserve_client.wire.limits import MAX_BODY_BYTES
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, ModelList, TaskDescription

Reply = TypeVar("Reply", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
_PASSING_CODES = (408, 429, 503)
_PROXY_CODES = (500, 502)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Connection(Backend):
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
        self._max_retries, self._has_answered = max_retries, False

    async def describe(self, task: Mapping[str, Any]) -> TaskDescription:
        return await self._post("/v1/task", task, TaskDescription)

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        return await self._post("/v1/decision", request, DecisionResponse)

    async def embed(
        self, request: Mapping[str, Any], wanted: Weights | None = None
    ) -> EmbeddingResponse:
        return await self._post("/v1/embeddings", request, EmbeddingResponse)

    async def list_models(self) -> list[str]:
        return [card.id for card in (await self._call("GET", "/v1/models", ModelList)).data]

    async def close(self) -> None:
        await self._http.aclose()

    async def _post(self, path: str, request: Mapping[str, Any], kind: type[Reply]) -> Reply:
        body = json.dumps(request).encode()
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLargeError(
                f"the request would have {len(body):,} bytes; the limit is {MAX_BODY_BYTES:,}"
            )
        return await self._call("POST", path, kind, body)

    async def _call(
        self, method: str, path: str, kind: type[Reply], body: bytes | None = None
    ) -> Reply:
        response = await retry(partial(self._attempt, method, path, body), self._max_retries)
        try:
            return kind.model_validate_json(response.content)
        except ValidationError:
            raise DecisionError(f"{response.url} does not answer as treeserve does") from None

    async def _attempt(self, method: str, path: str, body: bytes | None) -> httpx.Response:
        try:
            response = await self._http.request(method, path, content=body)
        except httpx.TransportError as fault:
            error = UnavailableError(f"cannot reach {self._http.base_url}: {fault}")
            raise (PassingError(error) if self._was_cut(fault) else error) from None
        if not response.is_success:
            raise _read_error(response)
        self._has_answered = True
        return response

    def _was_cut(self, fault: httpx.TransportError) -> bool:
        """A server that was there may be restarting. One that never was is a wrong URL."""
        is_refused = isinstance(fault, httpx.ConnectError)
        return self._has_answered if is_refused else isinstance(fault, _DROPPED)


def _read_error(response: httpx.Response) -> DecisionError | PassingError:
    code = response.status_code
    try:
        message = ErrorResponse.model_validate_json(response.content).error.message
        may_pass = code in _PASSING_CODES
    except ValidationError:
        # An error that is not in our format comes from a proxy, whose router may have died.
        message = f"{response.url} answered {code}: {quote(response.text)}"
        may_pass = code in _PASSING_CODES + _PROXY_CODES
    if message == NoEmbedderError().message:
        return NoEmbedderError()
    error = DecisionError.of(code, message)
    if not may_pass or response.headers.get(SHOULD_RETRY_HEADER) == "false":
        return error
    asked = response.headers.get("retry-after", "")
    return PassingError(error, int(asked) if asked.isdecimal() else 0)
