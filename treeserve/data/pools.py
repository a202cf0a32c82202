"""What each of a job's actors reserves, and where it gets its answers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import ray

from treeserve.local.client import LocalClient
from treeserve_client.client import Client


class Pool(NamedTuple):
    open_client: Callable[[], Client]
    resources: Mapping[str, Any]
    max_actors: int | None


def choose_engine_pool(
    model: str | None,
    adapter: str | None,
    engine_args: Mapping[str, Any],
    embedder: str | None,
    num_gpus: float | None,
    num_cpus: float | None,
) -> Pool:
    """Each actor runs the model itself. What is left out follows from the cluster as it is now."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    num_ranks = engine_args.get("tensor_parallel_size", 1)
    num_ranks *= engine_args.get("pipeline_parallel_size", 1)
    if num_gpus is None:
        num_gpus = num_ranks if any("GPU" in node for node in nodes) else 0
    if num_cpus is None:
        # Reading and writing need a CPU too.
        num_cpus = 1 if num_gpus else max(1, *(node.get("CPU", 0) for node in nodes)) - 1
    defaults: dict[str, Any] = {"distributed_executor_backend": "mp" if num_ranks > 1 else "uni"}
    if 0 < num_gpus < 1:
        defaults["gpu_memory_utilization"] = 0.9 * num_gpus
    open_client = partial(
        LocalClient,
        model,
        adapter=adapter,
        engine_args={**defaults, **engine_args},
        device="gpu" if num_gpus else "cpu",
        embedder=embedder,
    )
    resources = {"num_gpus": num_gpus, "num_cpus": num_cpus}
    return Pool(open_client, resources, max_actors=None if num_gpus else len(nodes))
