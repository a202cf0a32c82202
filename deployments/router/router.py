import asyncio
import json
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from decision import pipeline
from deployments.cluster.process import prepare_process
from deployments.config import AppConfig
from deployments.formats.openai_decisions import answer_openai
from deployments.formats.questions import is_vendors_model
from deployments.formats.rerank import answer_rerank
from deployments.formats.systemone import answer_system_one
from deployments.messages import GenerationWork, VerifyWork
from deployments.metrics import DriftMetrics, RouterMetrics, count
from deployments.router.admission import TokenQueue, estimate_tokens
from deployments.router.embedder import EmbedderPool
from deployments.router.liveness import OptionalPool
from deployments.router.parsing import (
    VerifyInput,
    check_nesting,
    read_generation,
    read_verify_batch,
)
from deployments.router.pool import ModelChangedError, ModelPool
from speculative.request import VerifyRequest, VerifyResponse
from tokentree.tasks import map_concurrently
from treeserve_client.wire.embeddings import EmbeddingRequest
from treeserve_client.wire.errors import (
    DeadlineError,
    DecisionError,
    InvalidRequestError,
    NoEmbedderError,
)
from treeserve_client.wire.request import DecisionRequest, Task
from treeserve_client.wire.response import DecisionResponse, Result, TaskDescription

JsonObject = dict[str, Any]
Reply = TypeVar("Reply")


class Router:
    """The methods of the application's handle. They raise `DecisionError`.

    A router imports neither PyTorch nor vLLM.
    """

    def __init__(
        self,
        config: AppConfig,
        target: DeploymentHandle[Any],
        draft: DeploymentHandle[Any] | None,
        embedder: DeploymentHandle[Any] | None = None,
    ) -> None:
        prepare_process()
        # The event loop waits this long for a tokenising thread after each call into Ray, of which
        # a request makes dozens. Python's default is 5 ms.
        sys.setswitchinterval(0.0002)
        self._config, self._target = config, target
        self._metrics = metrics = RouterMetrics()
        self._drift_metrics = DriftMetrics()
        self._pool = ModelPool(target, config.target.max_replicas, metrics.retries.inc)
        self._draft_pool = None
        if draft and config.draft:
            pool = ModelPool(draft, config.draft.max_replicas, metrics.retries.inc)
            self._draft_pool = OptionalPool(pool)
        self._embedder = None
        if embedder and config.embedder:
            pool = ModelPool(embedder, config.embedder.max_replicas, metrics.retries.inc)
            self._embedder = EmbedderPool(pool, config.embedder)
        self._queue = TokenQueue(config.router.max_queued_tokens, metrics.queued_tokens.set)
        self._sampled_at = time.monotonic(), time.process_time()

    async def decide(self, request: DecisionRequest | Mapping[str, Any]) -> DecisionResponse:
        with self._observe("decision"):
            if not isinstance(request, DecisionRequest):
                request = DecisionRequest.from_data(request)
            # A full queue refuses a request before it has cost any tokenising.
            with self._queue.enter(estimate_tokens(request.contexts)) as slot:
                arguments = self._pool, self._draft_pool, self._config.limits, slot, self._embedder
                decide = partial(pipeline.decide, request, *arguments)
                response = await self._run(decide, request.timeout_ms)
            self._count_results(request, response)
            return response

    async def describe(self, task: Task | Mapping[str, Any]) -> TaskDescription:
        """Checks a request without contexts, and says which models would answer it."""
        with self._observe("task"):
            if not isinstance(task, Task):
                task = Task.from_data(task)
            with self._queue.enter(0):
                models = self._pool, self._draft_pool, self._embedder
                return await self._run(partial(pipeline.describe, task, *models), task.timeout_ms)

    def list_models(self) -> list[str]:
        """The target's name, and then its adapters'."""
        return [self._config.target.served_name, *self._config.target.adapters]

    async def embed(self, request: JsonObject) -> JsonObject:
        """OpenAI's embeddings, as dicts."""
        with self._observe("embedding"):
            asked = EmbeddingRequest.from_data(request)
            if self._embedder is None:
                raise NoEmbedderError
            with self._queue.enter(estimate_tokens(asked.input)):
                embed = partial(self._embedder.embed, asked.input, asked.prompt)
                embeddings = await self._run(embed, timeout_ms=None)
            reply = await asyncio.to_thread(embeddings.to_response, asked.encoding_format)
            return reply.model_dump()

    async def system_one(self, request: JsonObject) -> JsonObject:
        """TypeSafe's format, as dicts."""
        check_nesting(request)
        return await answer_system_one(request, self._decide_for_sdk)

    async def openai_decisions(self, request: JsonObject) -> JsonObject:
        check_nesting(request)
        return await answer_openai(request, self._decide_for_sdk)

    async def rerank(self, request: JsonObject) -> JsonObject:
        """Cohere's and Jina's format, as dicts."""
        check_nesting(request)
        return await answer_rerank(request, self._decide_for_sdk)

    async def complete(self, request: JsonObject) -> JsonObject:
        """OpenAI's completions, as dicts."""
        return await self._generate_whole(request, is_chat=False)

    async def chat(self, request: JsonObject) -> JsonObject:
        return await self._generate_whole(request, is_chat=True)

    async def stream_completion(self, request: JsonObject) -> AsyncGenerator[JsonObject]:
        async with aclosing(self.generate_json(request, is_chat=False, stream=True)) as chunks:
            async for chunk in chunks:
                yield json.loads(chunk)

    async def stream_chat(self, request: JsonObject) -> AsyncGenerator[JsonObject]:
        async with aclosing(self.generate_json(request, is_chat=True, stream=True)) as chunks:
            async for chunk in chunks:
                yield json.loads(chunk)

    async def generate_json(
        self, request: object, *, is_chat: bool, stream: bool
    ) -> AsyncGenerator[str]:
        """The JSON text of each chunk, or of the whole response."""
        with self._observe("chat" if is_chat else "completion"):
            generation = read_generation(request, self.list_models(), is_chat, stream)
            model, adapters = generation.body.get("model"), self._config.target.adapters
            work = GenerationWork(generation, model if model in adapters else None)
            started = time.monotonic()
            with self._queue.enter(estimate_tokens([repr(generation)])):
                async with aclosing(self._pool.generate(work)) as chunks:
                    while True:
                        # A timeout must not span a yield, where the task is the consumer's.
                        async with self._deadline(started):
                            chunk = await anext(chunks, None)
                        if chunk is None:
                            return
                        yield chunk

    async def verify(
        self, request: VerifyInput | list[VerifyInput]
    ) -> VerifyResponse | list[VerifyResponse]:
        with self._observe("verify"):
            batch = read_verify_batch(request)

            async def verify_one(numbered: tuple[int, VerifyRequest]) -> VerifyResponse:
                try:
                    return await self._pool.verify(VerifyWork(numbered[1]))
                except InvalidRequestError as error:
                    place = f"[{numbered[0]}]." if isinstance(request, list) else ""
                    raise InvalidRequestError(place + error.message) from None

            with self._queue.enter(sum(len(one.prompt_token_ids) for one in batch)):
                async with self._deadline(time.monotonic()):
                    responses = await map_concurrently(verify_one, [*enumerate(batch)], len(batch))
            return responses if isinstance(request, list) else responses[0]

    async def _decide_for_sdk(self, request: DecisionRequest) -> DecisionResponse:
        name = request.model or ""
        if is_vendors_model(name) and name not in self._config.target.adapters:
            request = request.model_copy(update={"model": None})
        return await self.decide(request)

    def _count_results(self, request: DecisionRequest, response: DecisionResponse) -> None:
        results = [result for result in response.results if isinstance(result, Result)]
        count(self._metrics.decisions, len(results))
        if request.max_error:
            self._drift_metrics.count_abstentions(results)
        if request.is_cascade:
            self._drift_metrics.count_escalations(results)

    async def _generate_whole(self, request: JsonObject, is_chat: bool) -> JsonObject:
        chunks = self.generate_json(request, is_chat=is_chat, stream=False)
        response: JsonObject = json.loads("".join([chunk async for chunk in chunks]))
        return response

    @contextmanager
    def _observe(self, kind: str) -> Iterator[None]:
        started, code = time.perf_counter(), 500
        try:
            yield
            code = 200
            self._metrics.latency.observe(time.perf_counter() - started, {"kind": kind})
        except DecisionError as error:
            code = error.code
            raise
        except (asyncio.CancelledError, GeneratorExit):
            code = 499  # the caller left
            raise
        finally:
            self._metrics.requests.inc(tags={"kind": kind, "code": str(code)})

    async def _run(self, job: Callable[[], Awaitable[Reply]], timeout_ms: int | None) -> Reply:
        """Starts again if a config update replaces the model midway."""
        async with self._deadline(time.monotonic(), timeout_ms):
            while True:
                with suppress(ModelChangedError):
                    return await job()

    @asynccontextmanager
    async def _deadline(self, started: float, timeout_ms: int | None = None) -> AsyncIterator[None]:
        timeout_ms = timeout_ms or self._config.timeout_ms
        try:
            async with asyncio.timeout(started + timeout_ms / 1000 - time.monotonic()):
                yield
        except TimeoutError:
            raise DeadlineError(f"no answer within {timeout_ms:,} ms (timeout_ms)") from None

    async def drain(self) -> int:
        """Refuses new requests from now on. Gives the number that are still open."""
        self._queue.is_closed = True
        return self._queue.num_requests

    async def record_autoscaling_stats(self) -> dict[str, float]:
        wall, cpu = self._sampled_at
        self._sampled_at = time.monotonic(), time.process_time()
        return {"cpu_use": (self._sampled_at[1] - cpu) / (self._sampled_at[0] - wall)}
