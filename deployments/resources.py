"""What one replica of a model reserves, and where its ranks run."""

from dataclasses import dataclass
from typing import Any, Self

import ray

from deployments.config import ConfigError, TargetConfig


@dataclass(frozen=True)
class Reservation:
    config: TargetConfig
    num_cpus: float
    gpus_per_rank: float

    @classmethod
    def choose(cls, config: TargetConfig) -> Self:
        """Fill in what the config leaves out from the cluster as it is now."""
        num_gpus, num_cpus = config.num_gpus, config.num_cpus
        if num_gpus is None:
            num_gpus = min(1.0, max(_by_node("GPU")))
        if num_cpus is None and num_gpus:
            num_cpus = 1.0
        elif num_cpus is None:
            # Ray gives a replica as many threads as it has CPUs, and above one, only whole CPUs.
            share = min(max(_by_node("CPU")), sum(_by_node("CPU")) / config.max_replicas)
            num_cpus = share // 1 or share * 100 // 1 / 100
        return cls(config, num_cpus, num_gpus)

    @property
    def total(self) -> dict[str, float]:
        return {"CPU": self.num_cpus, "GPU": self.gpus_per_rank * self.config.num_ranks}

    @property
    def engine_args(self) -> dict[str, Any]:
        """vLLM has Ray actors as ranks on GPUs only; on CPUs they are the replica's processes."""
        several = "ray" if self.gpus_per_rank else "mp"
        executor = several if self.config.num_ranks > 1 else "uni"
        return {"distributed_executor_backend": executor} | self.config.engine_args

    @property
    def deployment_options(self) -> dict[str, Any]:
        if self.engine_args["distributed_executor_backend"] != "ray":
            return {"ray_actor_options": {"num_cpus": self.num_cpus, "num_gpus": self.total["GPU"]}}
        if not self.gpus_per_rank:
            raise ConfigError("target: the ray executor needs GPUs")
        first, *others = [{"GPU": self.gpus_per_rank} for _ in range(self.config.num_ranks)]
        return {
            "ray_actor_options": {
                "num_cpus": self.num_cpus,
                "runtime_env": {"env_vars": {"VLLM_RAY_PER_WORKER_GPUS": str(self.gpus_per_rank)}},
            },
            # Serve puts the replica in the first bundle, and vLLM a rank in every one.
            "placement_group_bundles": [first | {"CPU": self.num_cpus}, *others],
            "placement_group_strategy": "STRICT_PACK" if self.config.num_stages == 1 else "PACK",
        }


def _by_node(resource: str) -> list[float]:
    if not ray.is_initialized():
        raise ConfigError("set target.num_gpus and target.num_cpus, or call ray.init() first")
    return [float(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
