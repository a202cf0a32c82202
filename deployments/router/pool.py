"""A deployment's replicas, as a router sees them: one model that survives their faults."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, MutableMapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar, cast

from cachetools import TTLCache
from grpc import RpcError
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from decision.embedding import Embeddings
from decision.prompt.formats import Questionnaire, Renderings
from decision.scoring.compiler import Compiler
from decision.scoring.executor import JobProgress, Model
from deployments.cluster.packing import ShardPacker
from deployments.cluster.transport import over_grpc
from deployments.messages import (
    EmbeddingWork,
    GenerationWork,
    ModelInfo,
    Refusal,
    RenderWork,
    ShardWork,
    VerifyWork,
    Work,
)
from speculative.request import VerifyResponse
from tokentree.log import logger
from tokentree.scorer import Scores
from tokentree.shard import Shard
from treeserve_client.wire.errors import DecisionError, FatalInputError, UnavailableError

AnyWork = TypeVar("AnyWork", bound=Work)
_Fault: TypeAlias = Refusal | DecisionError | None
"""None is a replica's death."""

# An input that crashes engines must not get to crash them all.
_MAX_RETRIES = 2
# Nor when a caller sends it again, as some SDKs do after any 503.
_QUARANTINE_S = 600
_FATAL = f"{_MAX_RETRIES + 1} replicas died under this input; do not send it again"
# A shard is then one of a GPU's steps, so a job of a few steps already spreads over the replicas.
_SHARDS_PER_BUDGET = 4
_PAUSE_S = 0.25
_CANCELLATION_LAG_S = 1.0


class ModelChangedError(Exception):
    """A config update replaced the model, so a job's tokens and scores are void."""


class ModelPool:
    """The `Executor` of a cluster. Its calls raise `DecisionError`."""

    def __init__(
        self, handle: DeploymentHandle[Any], max_replicas: int, on_retry: Callable[[], None]
    ) -> None:
        self._max_replicas, self._on_retry = max_replicas, on_retry
        self._methods = {
            "describe": handle.describe,
            "is_up": handle.is_up,
            "verify": handle.verify,
            "embed": over_grpc(handle).embed,
            "render": over_grpc(handle).render,
            "score": over_grpc(handle).score,
            # Over gRPC, Serve tells `PrefixRouter` where a call went only once it has ended.
            "score_heavy": handle.score,
            "generate": over_grpc(handle).options(stream=True).generate,
        }
        self._packer = ShardPacker()
        self._model: Model | None = None
        self._describing = asyncio.Lock()
        self._fatal_inputs: MutableMapping[bytes, bool] = TTLCache(1024, _QUARANTINE_S)

    async def get_model(self) -> Model:
        """Asks a replica the first time, which wakes one."""
        async with self._describing:
            while self._model is None:
                if info := await self._call("describe"):
                    self._model = await asyncio.to_thread(self._load_model, info)
            return self._model

    async def is_up(self) -> bool:
        """Waits for a replica, which wakes one."""
        try:
            return bool(await self._call("is_up"))
        except UnavailableError:
            return False

    async def score(self, shard: Shard, number: int, job: JobProgress) -> list[Scores]:
        """Also raises `ModelChangedError`."""
        cost, model = sum(shard.costs), job.model
        backlog = max(cost, job.num_left // model.max_shards_in_flight)
        weight = math.ceil(cost / model.shard_tokens)
        whole, lean = self._packer.pack(shard)
        work = ShardWork(
            whole, job.num_context_tokens, backlog, number=number, model_id=model.id, weight=weight
        )
        method = "score_heavy" if weight > 1 else "score"
        return cast(list[Scores], await self._persist(method, work, replace(work, shard=lean)))

    async def render(
        self, questionnaire: Questionnaire, number: int, job: JobProgress
    ) -> Renderings:
        work = RenderWork(questionnaire, number=number, model_id=job.model.id)
        return cast(Renderings, await self._persist("render", work))

    async def embed(self, work: EmbeddingWork) -> Embeddings:
        return cast(Embeddings, await self._persist("embed", work))

    async def verify(self, work: VerifyWork) -> VerifyResponse:
        return cast(VerifyResponse, await self._persist("verify", work))

    async def generate(self, work: GenerationWork) -> AsyncGenerator[str]:
        """Retried only until its first chunk, as a second replica would not go on from there."""
        self._check_quarantine(work)
        has_begun = False
        while True:
            call, fault = self._methods["generate"].remote(work), None
            async with _surviving(call):
                async for reply in call:  # type: ignore[union-attr]
                    if isinstance(reply, str):
                        has_begun = True
                        yield reply
                    else:
                        fault = reply
                if fault is None:
                    return
            if has_begun and not isinstance(fault, DecisionError):
                raise UnavailableError("the replica failed in the middle of the stream")
            work = await self._prepare_retry(work, fault)

    def _load_model(self, info: ModelInfo) -> Model:
        return Model(
            info.name,
            info.weights,
            Compiler(info.tokenizer_spec),
            info.id,
            shard_tokens=max(1, info.budget_tokens // _SHARDS_PER_BUDGET),
            # A budget at work and one waiting, on each replica. The rest stay in the router, for
            # whichever replica is free first.
            max_shards_in_flight=2 * _SHARDS_PER_BUDGET * self._max_replicas,
            adapters=info.adapters,
            state_shape=info.state_shape,
            format=info.format,
        )

    def _check_quarantine(self, work: Work) -> None:
        if self._fatal_inputs and work.digest in self._fatal_inputs:
            raise FatalInputError(_FATAL)

    async def _persist(self, method: str, work: Work, first_try: Work | None = None) -> Any:
        self._check_quarantine(work)
        reply = await self._call(method, first_try or work)
        while isinstance(reply, _Fault):
            work = await self._prepare_retry(work, reply)
            reply = await self._call(method, work)
        return reply

    async def _prepare_retry(self, work: AnyWork, fault: _Fault) -> AnyWork:
        """Gives what to send next. Raises if there is to be no retry."""
        if isinstance(fault, DecisionError):
            raise fault
        if fault:
            if fault.reason == "failed":
                raise DecisionError(f"the model failed; see the log of replica {fault.replica_id}")
            if fault.reason == "other_model":
                if self._model and self._model.id == work.model_id:
                    self._model = None
                raise ModelChangedError
            if fault.reason == "missing_parts":
                return replace(work, wanted_replica=fault.replica_id)
            work = replace(work, failed_replicas=work.failed_replicas | {fault.replica_id})
            if fault.reason == "engine_was_dead":
                # Not this call's doing. Serve is about to replace that replica.
                await asyncio.sleep(_PAUSE_S)
                return work
        if work.num_deaths == _MAX_RETRIES:
            self._fatal_inputs[work.digest] = True
            raise FatalInputError(_FATAL)
        logger.warning("A replica died under call %d; sending it again.", work.number)
        self._on_retry()
        return replace(work, num_deaths=work.num_deaths + 1)

    async def _call(self, method: str, *args: object) -> Any:
        """The method's result, or None if its replica died."""
        call = self._methods[method].remote(*args)
        async with _surviving(call):
            return await call
        return None


@asynccontextmanager
async def _surviving(call: Any) -> AsyncIterator[None]:
    """Swallows the death of the call's replica, and cancels the call if its caller leaves."""
    try:
        yield
    except (RayActorError, TaskCancelledError, RpcError):
        pass
    except DeploymentUnavailableError:
        raise UnavailableError("the model failed to start; see the server's log") from None
    except (asyncio.CancelledError, GeneratorExit) as error:
        call.cancel()
        task = asyncio.current_task()
        if isinstance(error, GeneratorExit) or not task or task.cancelling():
            raise
        # When a caller leaves, Serve cancels its calls first, and this task a moment later.
        # If that does not come, the call was hung up on because its replica is dead.
        await asyncio.sleep(_CANCELLATION_LAG_S)
