"""The description of the routes, and the page at `/docs` that shows it."""

from importlib import resources
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from deployments.page import add_files
from speculative.request import VerifyRequest
from treeserve_client.wire.errors import ErrorResponse
from treeserve_client.wire.request import DecisionRequest, Task

_STATIC = Path(str(resources.files("fastapi_offline")), "static")
_ASSETS = {f"/docs/{name}": _STATIC / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
DOCS_PATHS = {"/docs", "/openapi.json", *_ASSETS}

_COMPONENT = "#/components/schemas/{model}"
# Routes read their own bodies, so FastAPI does not know these.
_BODY_MODELS = (DecisionRequest, Task, VerifyRequest)
_TEXT, _QUESTION = "I was charged twice.", "Do they want money back?"
_SCHEMA = {"team": {"choices": ["billing", "technical", "shipping"]}, "urgent": {"type": "boolean"}}
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/decision": {"contexts": [_TEXT], "schema": _SCHEMA},
    "/v1/task": {"schema": _SCHEMA},
    "/v1/systemone": {
        "state": _TEXT,
        "questions": {"refund": {"type": "noul", "instructions": _QUESTION}},
    },
    "/v1/decisions": {
        "input": _TEXT,
        "questions": [{"type": "predicate", "instructions": _QUESTION}],
    },
    "/v1/rerank": {
        "query": "Can I get money back?",
        "documents": ["We ship daily.", "Refunds take a week."],
    },
    "/v1/completions": {"prompt": "The sky is blue because", "max_tokens": 20},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "Why is the sky blue?"}],
        "max_completion_tokens": 20,
    },
    "/v1/embeddings": {"input": [_TEXT]},
    "/v1/verify": {"prompt_token_ids": [100, 101], "paths": [[102, 103], [104]], "temperature": 0},
}


def describe_post(path: str, body: type[BaseModel] | None = None) -> dict[str, Any]:
    """Arguments for `FastAPI.post`."""
    schema = {"$ref": _COMPONENT.format(model=body.__name__)} if body else {"type": "object"}
    content = {"application/json": {"schema": schema, "example": _EXAMPLES[path]}}
    return {"path": path, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def describe_errors(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": ErrorResponse} for code in codes}


def add_docs(api: FastAPI) -> None:
    """Call it once all routes are there. The page needs no other host."""
    document = api.openapi()
    bodies = [(model, "validation") for model in _BODY_MODELS]
    _, schemas = models_json_schema(bodies, ref_template=_COMPONENT)  # type: ignore[arg-type]
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"API key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"API key": []}]
    api.openapi = lambda: document  # type: ignore[method-assign]

    api.add_route("/docs", _send_page, ["GET"], include_in_schema=False)
    add_files(api, _ASSETS)


async def _send_page(_: Request) -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="treeserve API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )
