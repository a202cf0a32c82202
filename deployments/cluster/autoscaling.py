from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.serve.config import AutoscalingContext

from deployments.config import Replicated


class Peak:
    """A load's highest level since it was last read, so that work between two samples counts."""

    def __init__(self) -> None:
        self._level = self._peak = 0

    @contextmanager
    def add(self, amount: int) -> Iterator[None]:
        self._level += amount
        self._peak = max(self._peak, self._level)
        try:
            yield
        finally:
            self._level -= amount

    def take(self) -> int:
        peak, self._peak = self._peak, self._level
        return peak


class LoadPolicy:
    """Enough replicas to hold every kind of load at its target. Serve adds delays and bounds."""

    def __init__(self, targets: dict[str, float]) -> None:
        self._targets = targets

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
        loads = context.aggregated_metrics or {}
        needs = [sum(loads.get(name, {}).values()) / goal for name, goal in self._targets.items()]
        # A request that waits for a replica to start is in no replica's load.
        return max(*needs, float(context.total_num_requests > 0)), {}


def scaling_options(config: Replicated) -> dict[str, Any]:
    if config.autoscaling is None:
        return {"num_replicas": config.num_replicas}
    options = config.autoscaling.model_dump()
    targets = {
        key.removeprefix("target_"): options.pop(key)
        for key in list(options)
        if key.startswith("target_")
    }
    options["policy"] = {"policy_function": LoadPolicy, "policy_kwargs": {"targets": targets}}
    options["metrics_interval_s"] = min(10.0, config.autoscaling.look_back_period_s / 3)
    return {"autoscaling_config": options}
