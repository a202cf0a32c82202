from typing import Any

import ray
from ray import serve
from ray.serve import Application

from deployments.config import AppConfig, ConfigError, TargetConfig
from deployments.router import TARGET_NAME, Router
from deployments.target import Target

# Serve's default of 5 would starve the engine's batches.
_MAX_ONGOING_REQUESTS = 1024


def build_app(args: dict[str, Any]) -> Application:
    """A router in front of the target model. `args` holds the keys of `AppConfig`."""
    config = AppConfig.from_args(args)
    target = serve.deployment(
        name=TARGET_NAME,
        ray_actor_options=_choose_resources(config.target),
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        # A model that failed to load will fail again, a minute later.
        max_constructor_retry_count=1,
    )(Target)
    router = serve.deployment(
        name="Router", ray_actor_options={"num_cpus": 0}, max_ongoing_requests=_MAX_ONGOING_REQUESTS
    )(serve.ingress()(Router))
    return router.bind(config, target.bind(config))


def _choose_resources(target: TargetConfig) -> dict[str, float]:
    num_gpus, num_cpus = target.num_gpus, target.num_cpus
    if num_gpus is None:
        num_gpus = min(1.0, _largest_node("GPU"))
    if num_cpus is None:
        # Ray gives a replica as many threads as it has CPUs.
        num_cpus = 1.0 if num_gpus else _largest_node("CPU")
    return {"num_gpus": num_gpus, "num_cpus": num_cpus}


def _largest_node(resource: str) -> float:
    if not ray.is_initialized():
        raise ConfigError("set target.num_gpus and target.num_cpus, or call ray.init() first")
    return max(float(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"])
