"""The HTTP routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, Literal, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, computed_field
from starlette.exceptions import HTTPException

from decision import DecisionError, DecisionRequest, DecisionResponse, InvalidRequestError
from decision.errors import ErrorDetail, ErrorResponse
from decision.request import parse_json
from deployments.formats import systemone
from deployments.http.bodies import read_body, send, send_error
from deployments.page import add_page
from speculative.request import VerifyRequest, VerifyResponse

_OBJECT_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "treeserve"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def models(self) -> list[dict[str, str]]:
        """The same in TypeSafe's format."""
        return [
            {
                "name": card.id,
                "description": "Served by treeserve.",
                "release_date": datetime.fromtimestamp(card.created, UTC).date().isoformat(),
            }
            for card in self.data
        ]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Service(Protocol):
    async def decide(self, request: DecisionRequest) -> DecisionResponse: ...
    async def system_one(self, request: Any) -> dict[str, Any]: ...
    async def openai_decisions(self, request: Any) -> dict[str, Any]: ...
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
        return send(await service.decide(DecisionRequest.from_body(await read_body(request))))

    @api.post(systemone.PATH, openapi_extra={"requestBody": _OBJECT_BODY})
    async def system_one(request: Request) -> Response:
        """TypeSafe's questions."""
        body = await read_body(request)
        try:
            data = parse_json(body)
        except InvalidRequestError as error:
            raise systemone.MalformedBodyError(error.message) from None
        return send(await service.system_one(data))

    @api.post("/v1/decisions", openapi_extra={"requestBody": _OBJECT_BODY})
    async def openai_decisions(request: Request) -> Response:
        """OpenAI's questions."""
        return send(await service.openai_decisions(parse_json(await read_body(request))))

    @api.post("/v1/completions", openapi_extra={"requestBody": _OBJECT_BODY})
    async def complete(request: Request) -> Response:
        """OpenAI's completions, with the further key `speculation`."""
        return await _generate(service, request, is_chat=False)

    @api.post("/v1/chat/completions", openapi_extra={"requestBody": _OBJECT_BODY})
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
        return await service.verify(parse_json(await read_body(request)))

    @api.get("/v1/models")
    async def list_models() -> ModelList:
        return ModelList(data=service.list_models())

    @api.get("/health", responses=_errors(503))
    async def health() -> Health:
        await service.check_ready()
        return Health()

    @api.exception_handler(DecisionError)
    async def send_decision_error(request: Request, error: DecisionError) -> Response:
        return send_error(error, request.scope)

    @api.exception_handler(HTTPException)
    async def send_routing_error(_: Request, error: HTTPException) -> Response:
        detail = ErrorDetail(
            code=error.status_code, type=InvalidRequestError.type, message=error.detail
        )
        return send(ErrorResponse(error=detail), error.status_code, error.headers)

    add_page(api)
    return api


async def _generate(service: Service, request: Request, is_chat: bool) -> Response:
    data = parse_json(await read_body(request))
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


def _describe_body(model: type[BaseModel]) -> dict[str, Any]:
    return {
        "required": True,
        "content": {"application/json": {"schema": model.model_json_schema()}},
    }


def _errors(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": ErrorResponse} for code in codes}
