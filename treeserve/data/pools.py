"""What each of a job's actors reserves, and where it gets its answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.serve.handle import DeploymentHandle

from treeserve.data.handle import HandleBackend
from treeserve.local.client import LocalClient
from treeserve_client.client import Client

# Each keeps eight requests open, so these fill several replicas.
_MAX_CALLERS = 4


@dataclass(frozen=True)
class EnginePool:
    """Each actor runs the model itself."""

    model: str | None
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
        return cls(model, {**defaults, **engine_args}, embedder, resources, max_actors)

    def open_client(self, adapter: str | None) -> Client:
        return LocalClient(
            self.model,
            adapter=adapter,
            engine_args=self.engine_args,
            device="gpu" if self.resources["num_gpus"] else "cpu",
            embedder=self.embedder,
        )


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

    def open_client(self, adapter: str | None) -> Client:
        """The application has its own adapters, which a task names."""
        if self.handle:
            return Client.of(HandleBackend(self.handle))
        assert self.url
        return Client(self.url, api_key=self.api_key)
