from dataclasses import dataclass
from typing import Any

from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase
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


class NoPrometheus(PrometheusStatLogger):
    """Stands in for vLLM's own metrics, which are served nowhere and take a tenth of our time.

    They also share one registry in a process, so two engines that start at once would clash.
    """

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = record = record_admission_rejection = record_sleep_state = _ignore
    log_engine_initialized = _ignore
