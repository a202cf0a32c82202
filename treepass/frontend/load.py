from dataclasses import dataclass
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats


@dataclass
class EngineLoad(StatLoggerBase):
    """The scheduler's state after its latest step."""

    num_running: int = 0
    """With those that wait for a place in the batch."""
    cache_use: float = 0.0
    """The share of the KV cache that requests hold. Cached prefixes that none holds are free."""

    def replace_prometheus(self, llm: AsyncLLM) -> None:
        """vLLM's own metrics are served nowhere, and take a tenth of a replica's time."""
        assert llm.logger_manager
        loggers = llm.logger_manager.stat_loggers
        loggers[:] = [logger for logger in loggers if not isinstance(logger, PrometheusStatLogger)]

    def record(self, scheduler_stats: SchedulerStats | None, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.num_running = scheduler_stats.num_running_reqs + scheduler_stats.num_waiting_reqs
            self.cache_use = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        pass
