"""What each of a job's actors reserves, and where it gets its answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import ray
import tenacity
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from treeserve.backend import DEFAULT_MODEL
from treeserve.environment import Device
from treeserve.local.models import LocalModels, LocalTarget, choose_embedder
from treeserve.remote import RemoteModels
from treeserve_client.connection import MAX_RETRIES, check_model
from treeserve_client.identity import pin_weights
from treeserve_client.wire.errors import FatalInputError, OverloadedError, UnavailableError
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Role

# Each keeps eight requests open, so these fill several replicas.
_MAX_CALLERS = 4


class Decider(Protocol):
    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class EnginePool:
    """Each actor runs the model itself."""

    model: str
    engine_args: Mapping[str, Any]
    embedder: str | None
    resources: Mapping[str, Any]
    max_actors: int | None

    @classmethod
    def choose(
        cls,
        model: str | None,
        engine_args: Mapping[str, Any],
        embedder: str | None,
        num_gpus: float | None,
        num_cpus: float | None,
    ) -> Self:
        """Fills in what is left out from the cluster as it is now."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        num_ranks = engine_args.get("tensor_parallel_size", 1)
        num_ranks *= engine_args.get("pipeline_parallel_size", 1)
        if num_gpus is None:
            num_gpus = num_ranks if any("GPU" in node for node in nodes) else 0
        if num_cpus is None:
            # Reading and writing need a CPU too.
            num_cpus = 1 if num_gpus else max(1, *(node.get("CPU", 0) for node in nodes)) - 1
        defaults: dict[str, Any] = {
            "distributed_executor_backend": "mp" if num_ranks > 1 else "uni"
        }
        if 0 < num_gpus < 1:
            defaults["gpu_memory_utilization"] = 0.9 * num_gpus
        resources = {"num_gpus": num_gpus, "num_cpus": num_cpus}
        max_actors = None if num_gpus else len(nodes)
        return cls(
            model or DEFAULT_MODEL, {**defaults, **engine_args}, embedder, resources, max_actors
        )

    async def connect(self, request: DecisionRequest) -> Decider:
        device: Device = "gpu" if self.resources["num_gpus"] else "cpu"
        target = LocalTarget(self.model, self.engine_args, device, request.model)
        models = LocalModels(target, choose_embedder(self.embedder, request.calibration))
        if request.first_role != "embedder":
            await models.start()
        return models


@dataclass(frozen=True)
class ApplicationPool:
    """Each actor calls a running application, at its URL or by its handle."""

    url: str | None
    api_key: str | None
    handle: DeploymentHandle[Any] | None
    num_cpus: float
    max_actors: int = _MAX_CALLERS

    @property
    def resources(self) -> Mapping[str, Any]:
        return {"num_cpus": self.num_cpus}

    async def connect(self, request: DecisionRequest) -> Decider:
        if self.handle:
            return _PinnedDecider(_HandleDecider(self.handle))
        assert self.url
        server = RemoteModels(self.url, self.api_key, request.model)
        await server.start()
        return _PinnedDecider(server)


@dataclass(frozen=True)
class _PinnedDecider:
    """Fails the job if another model answers than was asked for, or than answered before."""

    decider: Decider
    weights: dict[Role, Weights] = field(default_factory=dict)

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        response = await self.decider.decide(request)
        check_model(request, response)
        pin_weights(self.weights, response.weights)
        return response

    async def close(self) -> None:
        await self.decider.close()


@dataclass(frozen=True)
class _HandleDecider:
    handle: DeploymentHandle[Any]

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((OverloadedError, UnavailableError, RayActorError))
        & tenacity.retry_if_not_exception_type(FatalInputError),
        wait=tenacity.wait_random_exponential(max=20),
        stop=tenacity.stop_after_attempt(1 + MAX_RETRIES),
        reraise=True,
    )
    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse:
        response: DecisionResponse = await self.handle.decide.remote(request)
        return response

    async def close(self) -> None:
        pass
