"""The HTTP routes."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from importlib import metadata
from typing import Any, Literal, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from decision import DecisionError, DecisionRequest, DecisionResponse, InvalidRequestError
from decision.errors import BodyTooLargeError, ErrorDetail, ErrorResponse
from decision.limits import MAX_BODY_BYTES
from decision.request import parse_json
from speculative.request import VerifyRequest, VerifyResponse

_OPENAI_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "treeserve"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Service(Protocol):
    async def decide(self, request: DecisionRequest) -> DecisionResponse: ...
    async def verify(self, request: Any) -> VerifyResponse | list[VerifyResponse]: ...
    def generate_json(
        self, request: object, *, is_chat: bool, stream: bool
    ) -> AsyncGenerator[str]: ...
    async def check_ready(self) -> None: ...
    def list_models(self) -> list[ModelCard]: ...


def build_api(service: Service) -> FastAPI:
    api = FastAPI(title="treeserve", version=metadata.version("treeserve"), redoc_url=None)

    @api.post("/decision", include_in_schema=False)
    @api.post(
        "/v1/decision",
        response_model=DecisionResponse,
        responses=_errors(400, 401, 413, 429, 500, 503, 504),
        openapi_extra={"requestBody": _describe_body(DecisionRequest)},
    )
    async def decide(request: Request) -> Response:
        """Answer every field of a schema for each context, with probabilities."""
        return _send(await service.decide(DecisionRequest.from_body(await _read_body(request))))

    @api.post("/v1/completions", openapi_extra={"requestBody": _OPENAI_BODY})
    async def complete(request: Request) -> Response:
        """OpenAI's completions, with the further key `speculation`."""
        return await _generate(service, request, is_chat=False)

    @api.post("/v1/chat/completions", openapi_extra={"requestBody": _OPENAI_BODY})
    async def chat(request: Request) -> Response:
        """OpenAI's chat, with the further key `speculation`."""
        return await _generate(service, request, is_chat=True)

    @api.post(
        "/v1/verify",
        responses=_errors(400, 401, 413, 429, 500, 503, 504),
        openapi_extra={"requestBody": _describe_body(VerifyRequest)},
    )
    async def verify(request: Request) -> VerifyResponse | list[VerifyResponse]:
        """Check a draft against the model in one pass. A list of requests gives a list."""
        return await service.verify(parse_json(await _read_body(request)))

    @api.get("/v1/models")
    async def list_models() -> ModelList:
        return ModelList(data=service.list_models())

    @api.get("/health", responses=_errors(503))
    async def health() -> Health:
        await service.check_ready()
        return Health()

    @api.exception_handler(DecisionError)
    async def send_decision_error(_: Request, error: DecisionError) -> Response:
        return send_error(error)

    @api.exception_handler(HTTPException)
    async def send_routing_error(_: Request, error: HTTPException) -> Response:
        detail = ErrorDetail(
            code=error.status_code, type=InvalidRequestError.type, message=error.detail
        )
        return _send(ErrorResponse(error=detail), error.status_code, error.headers)

    return api


async def _generate(service: Service, request: Request, is_chat: bool) -> Response:
    data = parse_json(await _read_body(request))
    stream = isinstance(data, dict) and data.get("stream") is True
    chunks = service.generate_json(data, is_chat=is_chat, stream=stream)
    if not stream:
        return Response("".join([chunk async for chunk in chunks]), media_type="application/json")
    # Until the first chunk, a failure can still have its own status.
    first = await anext(chunks)
    return StreamingResponse(_as_events(first, chunks), media_type="text/event-stream")


async def _as_events(first: str, others: AsyncGenerator[str]) -> AsyncGenerator[str]:
    async with aclosing(others):
        yield f"data: {first}\n\n"
        try:
            async for chunk in others:
                yield f"data: {chunk}\n\n"
        except DecisionError as error:
            yield f"data: {error.to_response().model_dump_json()}\n\n"
        yield "data: [DONE]\n\n"


async def _read_body(request: Request) -> bytearray:
    too_large = BodyTooLargeError(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def send_error(error: DecisionError) -> Response:
    return _send(error.to_response(), error.code, error.headers)


def _send(
    model: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(model.model_dump_json(), status, headers, media_type="application/json")


def _describe_body(model: type[BaseModel]) -> dict[str, Any]:
    return {
        "required": True,
        "content": {"application/json": {"schema": model.model_json_schema()}},
    }


def _errors(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": ErrorResponse} for code in codes}
