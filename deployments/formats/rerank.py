"""`POST /v1/rerank`, as Cohere, Jina and vLLM have it."""

import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from deployments.formats.questions import Decide
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, explain
from treeserve_client.wire.input_model import RequestModel
from treeserve_client.wire.json_input import Integer
from treeserve_client.wire.limits import MAX_CONTEXTS
from treeserve_client.wire.request import CacheKey, DecisionRequest, Text
from treeserve_client.wire.response import Result

_FIELD = "answers_query"
# A model judges much better if the query follows the document, so a short one is repeated there.
_MAX_REPEATED_CHARACTERS = 200


def _read_document(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


class RerankRequest(RequestModel):
    """Unknown keys are ignored, as each service has its own."""

    query: Text = Field(min_length=1)
    documents: list[Annotated[Text, BeforeValidator(_read_document)]] = Field(
        min_length=1, max_length=MAX_CONTEXTS
    )
    top_n: Integer | None = Field(None, ge=0)
    return_documents: bool = True
    model: str | None = None
    prompt_cache_key: CacheKey | None = None


def _write_task(query: str) -> dict[str, Any]:
    """A long query is in the prefix, which an engine reads once for all the documents."""
    is_short = len(query) <= _MAX_REPEATED_CHARACTERS
    subject = f'the question "{query}"' if is_short else "the search query."
    spec = {"type": "boolean", "description": f"Whether the text answers {subject}"}
    task = {"schema": {_FIELD: spec}, "layout": "question"}
    return task if is_short else task | {"instructions": f'Search query: "{query}"'}


async def answer_rerank(data: object, decide: Decide) -> dict[str, Any]:
    try:
        request = RerankRequest.model_validate(data)
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
    filled = [index for index, text in enumerate(request.documents) if text.strip()]
    task = _write_task(request.query) | {
        "contexts": [request.documents[index] for index in filled] or ["-"],
        "truncate": "head",
        "model": request.model,
        "prompt_cache_key": request.prompt_cache_key,
    }
    try:
        response = await decide(DecisionRequest.from_data(task))
    except InvalidRequestError as error:
        message = error.message.replace("schema: its fields and instructions take", "query: takes")
        raise DecisionError.of(error.code, message) from None

    scores = [0.0] * len(request.documents)
    for index, result in zip(filled, response.results, strict=False):
        assert isinstance(result, Result)
        scores[index] = (result.fields[_FIELD].probabilities or {})["true"]
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
    num_tokens = response.usage.prompt_tokens + response.usage.scored_rows
    return {
        "id": f"rerank-{secrets.token_hex(8)}",
        "model": response.model,
        "results": [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
            for index in ranked
        ],
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }
