"""The Python client."""

import warnings
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from contextlib import ExitStack, aclosing, closing
from enum import Enum
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar, Unpack, overload

from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel

from treeserve_client.answer import Answer
from treeserve_client.batches import Batcher, ContextOrError, Outcome
from treeserve_client.collection import ArrowTable, iter_items
from treeserve_client.connection import DEFAULT_URL, MAX_RETRIES, Connection, check_model
from treeserve_client.contexts import to_context
from treeserve_client.options import Options, write_options
from treeserve_client.progress import Progress, report_progress
from treeserve_client.schemas import Schema, SchemaAdapter
from treeserve_client.wire.contexts import Context, ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.response import DecisionResponse

Instance = TypeVar("Instance", bound=BaseModel | Enum)
_Plain: TypeAlias = Answer[dict[str, Any]]
_Texts: TypeAlias = Iterable[object] | ArrowTable
_AsyncTexts: TypeAlias = _Texts | AsyncIterable[object]


class AsyncClient:
    """`api_key` defaults to `TREESERVE_API_KEY`. `max_retries` is for each request."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = MAX_RETRIES
    ) -> None:
        self._connection = Connection(url, api_key, max_retries)

    @overload
    async def decide(
        self,
        schema: type[Instance],
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Instance]]: ...
    @overload
    async def decide(
        self,
        schema: Mapping[str, Any],
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[_Plain]: ...
    @overload
    async def decide(
        self,
        schema: Schema,
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Any]]: ...
    async def decide(
        self,
        schema: Schema,
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Any]]:
        """An answer for each context, in order. Raises an error that is no context's fault."""
        async with aclosing(
            self.iter_answers(schema, texts, progress=progress, **options)
        ) as answers:
            return [answer async for answer in answers]

    @overload
    def iter_answers(
        self,
        schema: type[Instance],
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Answer[Instance]]: ...
    @overload
    def iter_answers(
        self,
        schema: Mapping[str, Any],
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[_Plain]: ...
    @overload
    def iter_answers(
        self,
        schema: Schema,
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Answer[Any]]: ...
    def iter_answers(
        self,
        schema: Schema,
        texts: _AsyncTexts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Answer[Any]]:
        """As `decide`, but reads only a few batches ahead. Closing it stops its requests."""
        adapter = SchemaAdapter(schema)
        batcher = _make_batcher(self._connection, adapter, options)
        items = (
            (_read(item) async for item in texts)
            if isinstance(texts, AsyncIterable)
            else map(_read, iter_items(texts))
        )

        async def generate() -> AsyncGenerator[Answer[Any]]:
            with report_progress(progress, texts) as advance:
                async with aclosing(batcher.run(items)) as batches:
                    async for batch in batches:
                        advance(len(batch))
                        for _, outcome in batch:
                            yield _build_answer(adapter, outcome)

        return generate()

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    """Sends from a thread of its own, so it also works under a running event loop."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = MAX_RETRIES
    ) -> None:
        self._connection = Connection(url, api_key, max_retries)
        resources = ExitStack()
        self._portal = resources.enter_context(start_blocking_portal())
        # An iterator that was left open may still have requests in flight.
        resources.callback(self._portal.call, partial(self._portal.stop, cancel_remaining=True))
        resources.callback(self._portal.call, self._connection.close)
        self._release = weakref.finalize(self, resources.close)

    @overload
    def decide(
        self,
        schema: type[Instance],
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Instance]]: ...
    @overload
    def decide(
        self,
        schema: Mapping[str, Any],
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[_Plain]: ...
    @overload
    def decide(
        self,
        schema: Schema,
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Any]]: ...
    def decide(
        self,
        schema: Schema,
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> list[Answer[Any]]:
        """An answer for each context, in order. Raises an error that is no context's fault."""
        with closing(self.iter_answers(schema, texts, progress=progress, **options)) as answers:
            return list(answers)

    @overload
    def iter_answers(
        self,
        schema: type[Instance],
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> Generator[Answer[Instance]]: ...
    @overload
    def iter_answers(
        self,
        schema: Mapping[str, Any],
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> Generator[_Plain]: ...
    @overload
    def iter_answers(
        self,
        schema: Schema,
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> Generator[Answer[Any]]: ...
    def iter_answers(
        self,
        schema: Schema,
        texts: _Texts,
        *,
        progress: Progress = False,
        **options: Unpack[Options],
    ) -> Generator[Answer[Any]]:
        """As `decide`, but reads only a few batches ahead. Closing it stops its requests."""
        adapter = SchemaAdapter(schema)
        batcher = _make_batcher(self._connection, adapter, options)
        items = map(_read, iter_items(texts))

        def generate() -> Generator[Answer[Any]]:
            with (
                report_progress(progress, texts) as advance,
                closing(batcher.run_blocking(items, self._portal)) as batches,
            ):
                for batch in batches:
                    advance(len(batch))
                    yield from (_build_answer(adapter, outcome) for _, outcome in batch)

        return generate()

    def close(self) -> None:
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _make_batcher(connection: Connection, adapter: SchemaAdapter, options: Options) -> Batcher:
    if examples := options.get("examples"):
        options = options | {"examples": [adapter.write_example(own) for own in examples]}
    request = write_options(options) | {"schema": adapter.json_schema}

    async def send(contexts: list[Context]) -> DecisionResponse:
        response = await connection.decide(request | {"contexts": contexts})
        check_model(request, response)
        return response

    return Batcher(send, warnings.warn, connection.max_retries)


def _read(item: object) -> tuple[None, ContextOrError]:
    try:
        return None, to_context(item)
    except ContextError as error:
        return None, InvalidRequestError(f"the text {error}")


def _build_answer(adapter: SchemaAdapter, outcome: Outcome) -> Answer[Any]:
    if isinstance(outcome, DecisionError):
        return Answer(outcome, {})
    value, truncated = adapter.read(outcome.decision), bool(outcome.usage.truncated_tokens)
    return Answer(value, outcome.fields, outcome.model, outcome.reasoning, truncated)
