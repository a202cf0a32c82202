from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from treeserve_client.backend import Backend
from treeserve_client.retries import PassingError, retry
from treeserve_client.wire.embeddings import EmbeddingResponse
from treeserve_client.wire.errors import FatalInputError, OverloadedError, UnavailableError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, TaskDescription


@dataclass(frozen=True)
class HandleBackend(Backend):
    """Calls an application in the same Ray cluster."""

    handle: DeploymentHandle[Any]

    async def describe(self, task: Mapping[str, Any]) -> TaskDescription:
        return cast(TaskDescription, await self._call("describe", task))

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        return cast(DecisionResponse, await self._call("decide", request))

    async def embed(
        self, request: Mapping[str, Any], wanted: Weights | None = None
    ) -> EmbeddingResponse:
        return EmbeddingResponse.model_validate(await self._call("embed", request))

    async def list_models(self) -> list[str]:
        return cast(list[str], await self._call("list_models"))

    async def _call(self, method: str, *args: object) -> object:
        async def attempt() -> object:
            try:
                return await getattr(self.handle, method).remote(*args)
            except FatalInputError:
                raise
            except (OverloadedError, UnavailableError) as error:
                raise PassingError(error) from None
            except RayActorError as error:
                raise PassingError(UnavailableError(f"the router has died: {error}")) from None

        return await retry(attempt)
