"""Prometheus metrics, which Ray exports with the prefix `ray_`."""

from ray.serve.metrics import Counter, Gauge, Histogram

_LATENCY_BOUNDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600]


class RouterMetrics:
    def __init__(self) -> None:
        self.requests = Counter("treeserve_requests", "Decision requests, by status.", ("code",))
        self.decisions = Counter("treeserve_decisions", "Contexts answered.")
        self.latency = Histogram(
            "treeserve_latency_seconds", "Time to answer a request.", _LATENCY_BOUNDS
        )
        self.queued_tokens = Gauge("treeserve_queued_tokens", "Accepted and not yet scored.")
        self.retries = Counter("treeserve_shard_retries", "Shards sent again after a fault.")


class TargetMetrics:
    def __init__(self) -> None:
        self.running_sequences = Gauge("treeserve_running_sequences", "In the engine's batch.")
        self.cache_use = Gauge("treeserve_cache_use", "Share of the KV cache that requests hold.")
        self._prefix_tokens = Counter("treeserve_prefix_tokens", "Prefix tokens, once a context.")
        self._cache_hits = Counter("treeserve_prefix_cached_tokens", "Those found in the cache.")

    def count_prefix(self, num_tokens: int, num_cached: int) -> None:
        count(self._prefix_tokens, num_tokens)
        count(self._cache_hits, min(num_cached, num_tokens))


def count(counter: Counter, amount: int) -> None:
    """Ray's counters refuse zero."""
    if amount:
        counter.inc(amount)
