"""The Python client."""

import json
import warnings
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar, Unpack, overload

from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError

from treeserve_client.answer import Answer
from treeserve_client.batches import Batcher, ContextOrError, Outcome
from treeserve_client.connection import DEFAULT_URL, Connection
from treeserve_client.options import Options, write_options
from treewire import DecisionError, InvalidRequestError
from treewire.errors import explain

Instance = TypeVar("Instance", bound=BaseModel)
Schema: TypeAlias = type[BaseModel] | Mapping[str, Any]
_Plain: TypeAlias = Answer[dict[str, Any]]


class AsyncClient:
    """`api_key` defaults to `TREESERVE_API_KEY`. `max_retries` is for each request."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = 10
    ) -> None:
        self._connection = Connection(url, api_key, max_retries)

    @overload
    async def decide(
        self, schema: type[Instance], texts: Iterable[str], **options: Unpack[Options]
    ) -> list[Answer[Instance]]: ...
    @overload
    async def decide(
        self, schema: Mapping[str, Any], texts: Iterable[str], **options: Unpack[Options]
    ) -> list[_Plain]: ...
    async def decide(
        self, schema: Schema, texts: Iterable[str], **options: Unpack[Options]
    ) -> list[Answer[Any]]:
        """An answer for each text, in order. Raises a `DecisionError` that is no text's fault."""
        if isinstance(texts, str):
            raise TypeError("texts must be several strings; put a single one in a list")
        wire_schema = dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()
        request = write_options(options) | {"schema": wire_schema}
        batcher = Batcher(
            lambda batch: self._connection.decide(request | {"contexts": batch}), warnings.warn
        )
        async with aclosing(batcher.run((None, _check(text)) for text in texts)) as batches:
            return [_build_answer(schema, o) async for batch in batches for _, o in batch]

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    """`AsyncClient` on a thread of its own, so it also works under a running event loop."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = 10
    ) -> None:
        self._client = AsyncClient(url, api_key=api_key, max_retries=max_retries)
        resources = ExitStack()
        self._portal = resources.enter_context(start_blocking_portal())
        resources.callback(self._portal.call, self._client.close)
        self._release = weakref.finalize(self, resources.close)

    @overload
    def decide(
        self, schema: type[Instance], texts: Iterable[str], **options: Unpack[Options]
    ) -> list[Answer[Instance]]: ...
    @overload
    def decide(
        self, schema: Mapping[str, Any], texts: Iterable[str], **options: Unpack[Options]
    ) -> list[_Plain]: ...
    def decide(
        self, schema: Schema, texts: Iterable[str], **options: Unpack[Options]
    ) -> list[Answer[Any]]:
        """An answer for each text, in order. Raises a `DecisionError` that is no text's fault."""
        # Read here, as a database cursor belongs to its thread.
        listed = texts if isinstance(texts, str) else list(texts)
        call = partial(self._client.decide, schema, listed, **options)
        future: Future[list[Answer[Any]]] = self._portal.start_task_soon(call)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check(text: object) -> ContextOrError:
    if isinstance(text, str):
        return text
    return InvalidRequestError(f"the text is of type {type(text).__name__}, not a string")


def _build_answer(schema: Schema, outcome: Outcome) -> Answer[Any]:
    if isinstance(outcome, DecisionError):
        return Answer(outcome, {})
    details = outcome.fields, outcome.model, outcome.reasoning
    if isinstance(schema, Mapping):
        return Answer(outcome.decision, *details)
    try:
        # As JSON, in which even a strict model takes an enum by its value.
        instance = schema.model_validate_json(json.dumps(outcome.decision))
    except ValidationError as error:
        problem = DecisionError(f"{schema.__name__} refused the answer: {explain(error)}")
        return Answer(problem, *details)
    return Answer(instance, *details)
