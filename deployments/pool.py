"""The target's replicas, as a router sees them: one model that survives their faults."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from decision import DecisionError
from decision.compiler import Compiler
from decision.errors import UnavailableError
from deployments.messages import ModelInfo, Parcel, Refusal
from tokentree import Scores

logger = logging.getLogger("treeserve")

# An input that crashes engines must not get to crash them all.
_MAX_RETRIES = 2
_PAUSE_S = 0.25


class ModelChangedError(Exception):
    """A config update replaced the model, so a job's tokens and scores are void."""


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    compiler: Compiler


class TargetPool:
    def __init__(self, target: DeploymentHandle[Any], on_retry: Callable[[], None]) -> None:
        self._target, self._on_retry = target, on_retry
        self._model: Model | None = None
        self._describing = asyncio.Lock()

    async def get_model(self) -> Model:
        """Asks a replica the first time, which wakes one."""
        async with self._describing:
            while self._model is None:
                if info := await self._call("describe"):
                    self._model = Model(info, await asyncio.to_thread(Compiler, info.dialect))
            return self._model

    async def score(self, parcel: Parcel) -> list[Scores]:
        """Raises `DecisionError` or `ModelChangedError`."""
        num_deaths = 0
        while not isinstance(reply := await self._call("score", parcel), list):
            if isinstance(reply, Refusal):
                self._raise_if_final(reply, parcel)
                parcel = replace(
                    parcel, failed_replicas=parcel.failed_replicas | {reply.replica_id}
                )
                if reply.reason == "engine_was_dead":
                    # Not this shard's doing. Serve is about to replace that replica.
                    await asyncio.sleep(_PAUSE_S)
                    continue
            num_deaths += 1
            if num_deaths > _MAX_RETRIES:
                raise UnavailableError(f"{num_deaths} replicas died while scoring these contexts")
            logger.warning("A replica died under shard %d; sending it again.", parcel.number)
            self._on_retry()
        return reply

    def _raise_if_final(self, refusal: Refusal, parcel: Parcel) -> None:
        if refusal.reason == "failed":
            raise DecisionError(f"scoring failed; see the log of replica {refusal.replica_id}")
        if refusal.reason == "other_model":
            if self._model and self._model.info.id == parcel.model_id:
                self._model = None
            raise ModelChangedError

    async def _call(self, method: str, *args: object) -> Any:
        """The method's result, or None if its replica died."""
        call = getattr(self._target, method).remote(*args)
        try:
            return await call
        except (RayActorError, TaskCancelledError):
            return None
        except DeploymentUnavailableError:
            raise UnavailableError("the model failed to start; see the server's log") from None
        except asyncio.CancelledError:
            call.cancel()
            raise
