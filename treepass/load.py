from dataclasses import dataclass
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats


@dataclass
class EngineLoad(StatLoggerBase):
    """The scheduler's state after its latest step."""

    num_running: int = 0
    """With those that wait for a place in the batch."""
    cache_use: float = 0.0
    """The share of the KV cache that requests hold. Cached prefixes that none holds are free."""

    def record(self, scheduler_stats: SchedulerStats | None, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.num_running = scheduler_stats.num_running_reqs + scheduler_stats.num_waiting_reqs
            self.cache_use = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        pass
