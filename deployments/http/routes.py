"""The HTTP routes."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from importlib import metadata
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from deployments.formats import systemone
from deployments.http.bodies import is_form, read_body, send, send_error
from deployments.http.multipart import read_form
from deployments.http.openapi import add_docs, describe_errors, describe_post
from deployments.http.profiles import DecisionReader
from deployments.page import PAGE_FILES, add_files
from deployments.page.grammar import write_grammar
from deployments.router.router import Router
from speculative.request import VerifyRequest, VerifyResponse
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import (
    DecisionError,
    ErrorDetail,
    ErrorResponse,
    InvalidRequestError,
    NotFoundError,
    quote,
)
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.request import DecisionRequest, Task
from treeserve_client.wire.response import DecisionResponse, ModelCard, ModelList, TaskDescription

_STARTED = int(time.time())
_POST_ERRORS = describe_errors(400, 401, 408, 413, 429, 500, 503, 504)


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    model: Literal["asleep"] | None = Field(None, exclude_if=lambda value: value is None)
    """Present until a model that was scaled to zero has a running replica."""


def build_api(router: Router, check_ready: Callable[[], Awaitable[Health]]) -> FastAPI:
    version = metadata.version("treeserve")
    api = FastAPI(title="treeserve", version=version, docs_url=None, redoc_url=None)
    reader = DecisionReader()

    @api.post("/decision", include_in_schema=False)
    @api.post(
        **describe_post("/v1/decision", DecisionRequest),
        response_model=DecisionResponse,
        responses=_POST_ERRORS,
    )
    async def decide(request: Request) -> Response:
        """Answer every field of a schema for each context, with probabilities."""
        return send(await router.decide(reader.read(await read_body(request))))

    @api.post(
        **describe_post("/v1/task", Task), response_model=TaskDescription, responses=_POST_ERRORS
    )
    async def describe(request: Request) -> Response:
        """Check a request without contexts, and give its fields and the models that answer."""
        return send(await router.describe(Task.from_body(await read_body(request))))

    @api.post(**describe_post(systemone.PATH))
    async def system_one(request: Request) -> Response:
        """TypeSafe's questions."""
        body = await read_body(request, takes_form=True)
        try:
            data = await read_form(request.headers, body) if is_form(request) else parse_json(body)
        except InvalidRequestError as error:
            raise systemone.MalformedBodyError(error.message) from None
        return send(await router.system_one(data))

    @api.post(**describe_post("/v1/decisions"))
    async def openai_decisions(request: Request) -> Response:
        """OpenAI's questions."""
        return send(await router.openai_decisions(parse_json(await read_body(request))))

    @api.post("/v2/rerank", include_in_schema=False)
    @api.post(**describe_post("/v1/rerank"), responses=_POST_ERRORS)
    async def rerank(request: Request) -> Response:
        """Order documents by how well each answers a query."""
        return send(await router.rerank(parse_json(await read_body(request))))

    @api.post(**describe_post("/v1/completions"))
    async def complete(request: Request) -> Response:
        """OpenAI's completions, with the further key `speculation`."""
        return await _generate(router, request, is_chat=False)

    @api.post(**describe_post("/v1/chat/completions"))
    async def chat(request: Request) -> Response:
        """OpenAI's chat, with the further key `speculation`."""
        return await _generate(router, request, is_chat=True)

    @api.post(**describe_post("/v1/embeddings"), responses=_POST_ERRORS)
    async def embed(request: Request) -> Response:
        """OpenAI's embeddings, from the config's embedder."""
        return send(await router.embed(parse_json(await read_body(request))))

    @api.post(**describe_post("/v1/verify", VerifyRequest), responses=_POST_ERRORS)
    async def verify(request: Request) -> VerifyResponse | list[VerifyResponse]:
        """Check a draft against the model in one pass. A list of requests gives a list."""
        return await router.verify(parse_json(await read_body(request)))

    @api.post("/page/grammar", include_in_schema=False)
    async def grammar(request: Request) -> Response:
        return send(await run_in_thread(write_grammar, reader.read(await read_body(request))))

    @api.head("/v1/models", include_in_schema=False)
    @api.get("/v1/models")
    async def list_models() -> ModelList:
        return ModelList(data=_list_cards(router))

    @api.head("/v1/models/{name:path}", include_in_schema=False)
    @api.get("/v1/models/{name:path}", responses=describe_errors(404))
    async def get_model(name: str) -> ModelCard:
        for card in _list_cards(router):
            if card.id == name:
                return card
        raise NotFoundError(f"the model {quote(name)} does not exist; see /v1/models")

    @api.head("/health", include_in_schema=False)
    @api.get("/health", responses=describe_errors(503))
    async def health() -> Health:
        return await check_ready()

    @api.exception_handler(DecisionError)
    async def send_decision_error(request: Request, error: DecisionError) -> Response:
        return send_error(error, request.scope)

    @api.exception_handler(HTTPException)
    async def send_routing_error(_: Request, error: HTTPException) -> Response:
        detail = ErrorDetail(
            code=error.status_code, type=InvalidRequestError.type, message=error.detail
        )
        return send(ErrorResponse(error=detail), error.status_code, error.headers)

    @api.exception_handler(Exception)
    async def send_unforeseen_error(request: Request, _: Exception) -> Response:
        # A plain 500 tells clients that the router died, and they would try again.
        return send_error(DecisionError("the server failed; see its log"), request.scope)

    add_files(api, PAGE_FILES)
    add_docs(api)
    return api


def _list_cards(router: Router) -> list[ModelCard]:
    model, *adapters = router.list_models()
    cards = [ModelCard(id=name, created=_STARTED, parent=model) for name in adapters]
    return [ModelCard(id=model, created=_STARTED), *cards]


async def _generate(router: Router, request: Request, is_chat: bool) -> Response:
    data = parse_json(await read_body(request))
    stream = isinstance(data, dict) and data.get("stream") is True
    chunks = router.generate_json(data, is_chat=is_chat, stream=stream)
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
