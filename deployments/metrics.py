"""Prometheus metrics, which Ray exports with the prefix `ray_`."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ray.serve.metrics import Counter, Gauge, Histogram

from treeserve_client.wire.response import Result

if TYPE_CHECKING:
    from treepass.frontend.usage import StepUsage

_LATENCY_BOUNDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600]
_LENGTH_BOUNDS = [0.5, 1, 2, 3, 4, 6, 8, 12, 16, 32]
# Callers name the fields, and each name is a time series for as long as the router lives.
_MAX_FIELD_NAMES, _MAX_NAME_LENGTH = 512, 64


class RouterMetrics:
    def __init__(self) -> None:
        self.requests = Counter("treeserve_requests", "By kind and status.", ("kind", "code"))  # type: ignore[arg-type]
        self.decisions = Counter("treeserve_decisions", "Contexts answered.")
        self.latency = Histogram(
            "treeserve_latency_seconds", "Time to answer a request.", _LATENCY_BOUNDS, ("kind",)
        )
        self.queued_tokens = Gauge("treeserve_queued_tokens", "Accepted and not yet scored.")
        self.retries = Counter("treeserve_shard_retries", "Calls sent again after a fault.")


class DriftMetrics:
    """Rates that rise when the texts move away from those that a profile was made with."""

    def __init__(self) -> None:
        self._guarded = Counter("treeserve_guarded_answers", "Under a max_error.", ("field",))
        self._abstained = Counter("treeserve_abstentions", "Those that abstained.", ("field",))
        self._cascaded = Counter("treeserve_cascaded_contexts", "Contexts answered in a cascade.")
        self._escalated = Counter("treeserve_escalations", "Those that the target answered.")
        self._names: set[str] = set()

    def count_abstentions(self, results: Sequence[Result]) -> None:
        abstentions = collections.Counter(
            name for result in results for name, field in result.fields.items() if field.abstain
        )
        for name in results[0].fields if results else []:
            tags = {"field": self._admit(name)}
            count(self._guarded, len(results), tags)
            count(self._abstained, abstentions[name], tags)

    def count_escalations(self, results: Sequence[Result]) -> None:
        count(self._cascaded, len(results))
        count(self._escalated, sum(result.answered_by == "target" for result in results))

    def _admit(self, name: str) -> str:
        name = name[:_MAX_NAME_LENGTH].encode(errors="replace").decode()
        if len(self._names) < _MAX_FIELD_NAMES:
            self._names.add(name)
        return name if name in self._names else "(other)"


class EngineMetrics:
    def __init__(self) -> None:
        self.running_sequences = Gauge("treeserve_running_sequences", "Inside the engine.")
        self.cache_use = Gauge("treeserve_cache_use", "Share of the KV cache that requests hold.")
        self._prefix_tokens = Counter("treeserve_prefix_tokens", "Prefix tokens, once a context.")
        self._cache_hits = Counter("treeserve_prefix_cached_tokens", "Those found in the cache.")

    def count_prefix(self, num_tokens: int, num_cached: int) -> None:
        count(self._prefix_tokens, num_tokens)
        count(self._cache_hits, min(num_cached, num_tokens))


class TargetMetrics:
    def __init__(self) -> None:
        self._generated = Counter("treeserve_generated_tokens", "Tokens generated.")
        self._accepted = Counter("treeserve_accepted_tokens", "Those that a draft supplied.")
        self._draft_length = Histogram(
            "treeserve_draft_length", "Draft tokens of a sequence in a step.", _LENGTH_BOUNDS
        )
        self._first_token = Histogram(
            "treeserve_first_token_seconds", "Time to the first token.", _LATENCY_BOUNDS
        )
        self._token_gap = Histogram(
            "treeserve_token_gap_seconds", "Time between a sequence's steps.", _LATENCY_BOUNDS
        )

    def count_step(self, step: "StepUsage") -> None:
        count(self._generated, step.num_tokens)
        if step.is_first:
            self._first_token.observe(step.wait_s)
        else:
            count(self._accepted, step.num_tokens - 1)
            self._draft_length.observe(step.num_drafted)
            self._token_gap.observe(step.wait_s)


def count(counter: Counter, amount: int, tags: dict[str, str] | None = None) -> None:
    """Ray's counters refuse zero."""
    if amount:
        counter.inc(amount, tags or {})
