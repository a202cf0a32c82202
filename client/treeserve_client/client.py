"""The Python client."""

import warnings
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sized,
)
from contextlib import aclosing, closing
from enum import Enum
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar, TypeVarTuple, Unpack, cast, overload

from anyio.from_thread import BlockingPortal
from pydantic import BaseModel

from treeserve_client.answer import Answer
from treeserve_client.backend import Backend
from treeserve_client.batches import Batcher
from treeserve_client.collection import ArrowTable, iter_items
from treeserve_client.connection import DEFAULT_URL, Connection
from treeserve_client.contexts import to_context
from treeserve_client.cutting import ContextOrError, Outcome
from treeserve_client.loop_thread import FOREVER_S, LoopThread
from treeserve_client.options import LabelOptions, Options, split_row_options, write_task
from treeserve_client.progress import report_progress
from treeserve_client.retries import MAX_RETRIES
from treeserve_client.schemas import Schema, SchemaAdapter
from treeserve_client.tables.columns import ask_for_columns
from treeserve_client.tables.labelling import TableLabelling
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError

Instance = TypeVar("Instance", bound=BaseModel | Enum)
Table = TypeVar("Table")
Reply = TypeVar("Reply")
Args = TypeVarTuple("Args")
_Plain: TypeAlias = Answer[dict[str, Any]]
_Texts: TypeAlias = Iterable[object] | ArrowTable
_AsyncTexts: TypeAlias = _Texts | AsyncIterable[object]


class _BaseClient:
    backend: Backend
    _max_retries = MAX_RETRIES

    def make_batcher(
        self, task: Mapping[str, Any], warn: Callable[[str], None] = warnings.warn
    ) -> Batcher:
        return Batcher(self.backend, task, warn, self._max_retries)


class AsyncClient(_BaseClient):
    """`api_key` defaults to `TREESERVE_API_KEY`. `max_retries` is for each request."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = MAX_RETRIES
    ) -> None:
        self.backend, self._max_retries = Connection(url, api_key, max_retries), max_retries
        self.open_blocking = partial(Client, url, api_key=api_key, max_retries=max_retries)
        """Gives a `Client` of the same server."""

    @overload
    async def decide(
        self, schema: type[Instance], texts: _AsyncTexts, **options: Unpack[Options]
    ) -> list[Answer[Instance]]: ...
    @overload
    async def decide(
        self, schema: Mapping[str, Any], texts: _AsyncTexts, **options: Unpack[Options]
    ) -> list[_Plain]: ...
    @overload
    async def decide(
        self, schema: Schema, texts: _AsyncTexts, **options: Unpack[Options]
    ) -> list[Answer[Any]]: ...
    async def decide(
        self, schema: Schema, texts: _AsyncTexts, **options: Unpack[Options]
    ) -> list[Answer[Any]]:
        """An answer for each context, in order. Raises an error that is no context's fault."""
        async with aclosing(self.iter_answers(schema, texts, **options)) as answers:
            return [answer async for answer in answers]

    @overload
    def iter_answers(
        self, schema: type[Instance], texts: _AsyncTexts, **options: Unpack[Options]
    ) -> AsyncGenerator[Answer[Instance]]: ...
    @overload
    def iter_answers(
        self, schema: Mapping[str, Any], texts: _AsyncTexts, **options: Unpack[Options]
    ) -> AsyncGenerator[_Plain]: ...
    @overload
    def iter_answers(
        self, schema: Schema, texts: _AsyncTexts, **options: Unpack[Options]
    ) -> AsyncGenerator[Answer[Any]]: ...
    def iter_answers(
        self, schema: Schema, texts: _AsyncTexts, **options: Unpack[Options]
    ) -> AsyncGenerator[Answer[Any]]:
        """As `decide`, but reads only a few batches ahead. Closing it stops its requests."""
        adapter, progress = SchemaAdapter(schema), options.pop("progress", False)
        batcher = self.make_batcher(write_task(adapter, options))
        items = (
            (_read(item) async for item in texts)
            if isinstance(texts, AsyncIterable)
            else map(_read, iter_items(texts))
        )

        async def generate() -> AsyncGenerator[Answer[Any]]:
            with report_progress(progress, _count(texts)) as advance:
                async with aclosing(batcher.run(items)) as batches:
                    async for batch in batches:
                        advance(len(batch))
                        for _, outcome in batch:
                            yield _build_answer(adapter, outcome)

        return generate()

    async def label(self, schema: Schema, table: Table, **options: Unpack[LabelOptions]) -> Table:
        """A copy of a pandas, polars or Arrow table, with each row's answers in further columns."""
        progress, probabilities = options.pop("progress", None), options.pop("probabilities", False)
        spec, others = split_row_options(options)
        task = ask_for_columns(write_task(SchemaAdapter(schema), others), probabilities)
        labelling = TableLabelling(table, spec.for_task(task))
        batcher = self.make_batcher(task)
        items = labelling.begin(task, (await batcher.pin()).fields, probabilities)
        with report_progress(progress, len(labelling.frame)) as advance:
            async with aclosing(batcher.run(items)) as batches:
                async for batch in batches:
                    labelling.add(batch)
                    advance(len(batch))
        return cast(Table, labelling.finish())

    async def close(self) -> None:
        await self.backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client(_BaseClient):
    """Sends from a thread of its own, so it also works under a running event loop."""

    def __init__(
        self, url: str = DEFAULT_URL, *, api_key: str | None = None, max_retries: int = MAX_RETRIES
    ) -> None:
        self._max_retries = max_retries
        self._open(Connection(url, api_key, max_retries))

    @staticmethod
    def of(backend: Backend) -> "Client":
        client = Client.__new__(Client)
        client._open(backend)
        return client

    def _open(self, backend: Backend) -> None:
        self.backend, self._thread = backend, LoopThread(backend.close)

    @property
    def portal(self) -> BlockingPortal:
        return self._thread.portal

    @overload
    def decide(
        self, schema: type[Instance], texts: _Texts, **options: Unpack[Options]
    ) -> list[Answer[Instance]]: ...
    @overload
    def decide(
        self, schema: Mapping[str, Any], texts: _Texts, **options: Unpack[Options]
    ) -> list[_Plain]: ...
    @overload
    def decide(
        self, schema: Schema, texts: _Texts, **options: Unpack[Options]
    ) -> list[Answer[Any]]: ...
    def decide(
        self, schema: Schema, texts: _Texts, **options: Unpack[Options]
    ) -> list[Answer[Any]]:
        """An answer for each context, in order. Raises an error that is no context's fault."""
        with closing(self.iter_answers(schema, texts, **options)) as answers:
            return list(answers)

    @overload
    def iter_answers(
        self, schema: type[Instance], texts: _Texts, **options: Unpack[Options]
    ) -> Generator[Answer[Instance]]: ...
    @overload
    def iter_answers(
        self, schema: Mapping[str, Any], texts: _Texts, **options: Unpack[Options]
    ) -> Generator[_Plain]: ...
    @overload
    def iter_answers(
        self, schema: Schema, texts: _Texts, **options: Unpack[Options]
    ) -> Generator[Answer[Any]]: ...
    def iter_answers(
        self, schema: Schema, texts: _Texts, **options: Unpack[Options]
    ) -> Generator[Answer[Any]]:
        """As `decide`, but reads only a few batches ahead. Closing it stops its requests."""
        adapter, progress = SchemaAdapter(schema), options.pop("progress", False)
        batcher = self.make_batcher(write_task(adapter, options))
        items = map(_read, iter_items(texts))

        def generate() -> Generator[Answer[Any]]:
            with (
                report_progress(progress, _count(texts)) as advance,
                closing(batcher.run_blocking(items, self.portal)) as batches,
            ):
                for batch in batches:
                    advance(len(batch))
                    yield from (_build_answer(adapter, outcome) for _, outcome in batch)

        return generate()

    def label(self, schema: Schema, table: Table, **options: Unpack[LabelOptions]) -> Table:
        """A copy of a pandas, polars or Arrow table, with each row's answers in further columns."""
        progress, probabilities = options.pop("progress", None), options.pop("probabilities", False)
        spec, others = split_row_options(options)
        task = ask_for_columns(write_task(SchemaAdapter(schema), others), probabilities)
        labelling = TableLabelling(table, spec.for_task(task))
        batcher = self.make_batcher(task)
        items = labelling.begin(task, self.call(batcher.pin).fields, probabilities)
        with (
            report_progress(progress, len(labelling.frame)) as advance,
            closing(batcher.run_blocking(items, self.portal)) as batches,
        ):
            for batch in batches:
                labelling.add(batch)
                advance(len(batch))
        return cast(Table, labelling.finish())

    def call(self, function: Callable[[*Args], Awaitable[Reply]], *args: *Args) -> Reply:
        """Runs it on the backend's event loop. An interrupt cancels it."""
        future = self.portal.start_task_soon(function, *args)
        try:
            return future.result(FOREVER_S)
        finally:
            future.cancel()

    def close(self) -> None:
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _count(texts: object) -> int | None:
    return len(texts) if isinstance(texts, Sized) else None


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
