"""What one replica of a model reserves, and where its ranks run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import ray

from deployments.cluster.transport import replica_runtime_env
from deployments.config import AppConfig, ConfigError, EmbedderConfig, ModelConfig
from treepass import CPU_ENVIRONMENT

_DRAFT_SHARE = 0.2
# Its matrices are small, so more threads add little.
_MAX_EMBEDDER_THREADS = 8


@dataclass(frozen=True)
class Reservation:
    config: ModelConfig
    num_cpus: float
    gpus_per_rank: float
    num_threads: int | None = None
    """Where it computes on CPUs that it has not reserved."""
    is_on_standby: bool = False

    def __post_init__(self) -> None:
        if self.config.num_ranks == 1 or not self.shares_card:
            return
        if self.gpus_per_rank <= 0.5:
            raise ConfigError(
                f"num_gpus: with {self.gpus_per_rank:g} for each rank of {self.config.model}, two"
                " ranks could land on one card; give each more than 0.5"
            )
        if self.engine_args["distributed_executor_backend"] != "ray":
            raise ConfigError("num_gpus: only the ray executor gives ranks a part of a card each")

    @classmethod
    def choose(cls, config: ModelConfig) -> Self:
        """Fill in what the config leaves out from the cluster as it is now."""
        num_gpus, num_cpus = config.num_gpus, config.num_cpus
        if num_gpus is None:
            num_gpus = min(1.0, max(_by_node("GPU")))
        if num_cpus is None and num_gpus:
            num_cpus = 1.0
        elif num_cpus is None:
            num_cpus = _share_cpus(config.max_replicas)
        return cls(config, num_cpus, num_gpus)

    @classmethod
    def choose_all(cls, config: AppConfig) -> dict[str, Self]:
        """By section. Left to themselves, target and draft share a device: they take turns."""
        target = cls.choose(config.target)
        if config.draft is None:
            return {"target": target._leave_room(config)}
        draft = cls.choose(config.draft)
        if config.draft.num_cpus is None and not draft.gpus_per_rank:
            draft = replace(draft, num_cpus=0, num_threads=max(1, int(target.num_cpus)))
        if config.target.num_gpus is config.draft.num_gpus is None and draft.gpus_per_rank:
            target = replace(target, gpus_per_rank=1 - _DRAFT_SHARE)
            draft = replace(draft, gpus_per_rank=_DRAFT_SHARE)
        if config.draft.standby_on_gpu and draft.gpus_per_rank:
            draft = replace(draft, config=config.draft.with_scaling_to_zero(), is_on_standby=True)
        return {"target": target._leave_room(config), "draft": draft}

    def _leave_room(self, config: AppConfig) -> Self:
        """A target that would take all of a device by default gives the embedder its part."""
        if (embedder := config.embedder) is None:
            return self
        if self.gpus_per_rank and self.config.num_gpus is None and embedder.num_gpus < 0.5:
            return replace(self, gpus_per_rank=round(self.gpus_per_rank - embedder.num_gpus, 4))
        if not self.gpus_per_rank and self.config.num_cpus is None and embedder.num_cpus:
            taken = embedder.num_cpus * embedder.max_replicas
            return replace(self, num_cpus=_share_cpus(self.config.max_replicas, taken))
        return self

    @property
    def total(self) -> dict[str, float]:
        return {"CPU": self.num_cpus, "GPU": self.gpus_per_rank * self.config.num_ranks}

    @property
    def shares_card(self) -> bool:
        return 0 < self.gpus_per_rank < 1

    @property
    def has_own_device(self) -> bool:
        """Whole cards, or cores that it has reserved."""
        return self.gpus_per_rank >= 1 if self.gpus_per_rank else self.num_cpus >= 1

    @property
    def engine_args(self) -> dict[str, Any]:
        """vLLM has Ray actors as ranks on GPUs only; on CPUs they are the replica's processes."""
        several = "ray" if self.gpus_per_rank else "mp"
        executor = several if self.config.num_ranks > 1 else "uni"
        defaults: dict[str, Any] = {"distributed_executor_backend": executor}
        if self.shares_card:
            defaults["gpu_memory_utilization"] = round(0.9 * self.gpus_per_rank, 3)
        return defaults | self.config.engine_args

    @property
    def deployment_options(self) -> dict[str, Any]:
        actor: dict[str, Any] = {"num_cpus": self.num_cpus}
        if self.engine_args["distributed_executor_backend"] != "ray":
            threads = {"OMP_NUM_THREADS": str(self.num_threads)} if self.num_threads else {}
            device = {} if self.gpus_per_rank else CPU_ENVIRONMENT
            actor["runtime_env"] = replica_runtime_env(**threads, **device)
            return {"ray_actor_options": actor | {"num_gpus": self.total["GPU"]}}
        if not self.gpus_per_rank:
            raise ConfigError("engine_args: the ray executor needs GPUs")
        first, *others = [{"GPU": self.gpus_per_rank} for _ in range(self.config.num_ranks)]
        actor["runtime_env"] = replica_runtime_env(VLLM_RAY_PER_WORKER_GPUS=str(self.gpus_per_rank))
        return {
            "ray_actor_options": actor,
            # Serve puts the replica in the first bundle, and vLLM a rank in every one.
            "placement_group_bundles": [first | {"CPU": self.num_cpus}, *others],
            "placement_group_strategy": "STRICT_PACK" if self.config.num_stages == 1 else "PACK",
        }


def reserve_for_embedder(config: EmbedderConfig) -> dict[str, Any]:
    """Its replicas' actor options."""
    variables = {} if config.num_gpus else dict(CPU_ENVIRONMENT)
    if not (config.num_cpus or config.num_gpus) and ray.is_initialized():
        # Half, as threads that outnumber the free cores slow each other.
        num_threads = min(_MAX_EMBEDDER_THREADS, max(_by_node("CPU")) // 2)
        variables["OMP_NUM_THREADS"] = str(max(1, int(num_threads)))
    reserved = {"num_cpus": config.num_cpus, "num_gpus": config.num_gpus}
    return reserved | {"runtime_env": replica_runtime_env(**variables)}


def count_cards(reservations: Iterable[Reservation], others: Iterable[float] = ()) -> int:
    """For their first replicas. A rank's share has to come from one card."""
    shares = [
        reservation.gpus_per_rank
        for reservation in reservations
        if reservation.gpus_per_rank
        for _ in range(max(1, reservation.config.min_replicas) * reservation.config.num_ranks)
    ]
    used: list[float] = []
    for share in sorted([*shares, *filter(None, others)], reverse=True):
        if (card := next((i for i, u in enumerate(used) if round(u + share, 4) <= 1), -1)) < 0:
            used.append(0)
        used[card] += share
    return len(used)


def _share_cpus(num_replicas: int, num_taken: float = 0) -> float:
    """Ray gives a replica as many threads as it has CPUs, and above one, only whole CPUs."""
    share = min(max(_by_node("CPU")), max(0, sum(_by_node("CPU")) - num_taken) / num_replicas)
    return share // 1 or share * 100 // 1 / 100


def _by_node(resource: str) -> list[float]:
    if not ray.is_initialized():
        raise ConfigError("set each model's num_gpus and num_cpus, or call ray.init() first")
    return [float(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
