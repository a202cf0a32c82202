"""Which replica gets a call."""

import asyncio
import hashlib
import random
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ray.serve._private.replica_result import ReplicaResult
from ray.serve.request_router import (
    FIFOMixin,
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from deployments.cluster.transport import hang_up_once_dead
from deployments.messages import Work

_BUSY_CALLS = 2
"""A replica that has this many more calls than another counts as busy."""


def rank_replicas(
    work: Work, queue_lengths: Mapping[str, int], heavy_weights: Mapping[str, int]
) -> list[str]:
    """Best first. Every router gives a prefix the same order, which new replicas hardly change."""
    prefix = hashlib.sha256(work.prefix).digest()
    order = sorted(queue_lengths, key=lambda name: hashlib.sha256(prefix + name.encode()).digest())
    # A job's shards leave together, before any queue shows them, so they are dealt out by number.
    first = work.number // _BUSY_CALLS % len(order)
    order = order[first:] + order[:first]
    # The weights are exact and the lengths can be seconds old, so the weights are sorted last.
    for loads in (queue_lengths, heavy_weights):
        order = _demote_busy(order, {name: loads.get(name, 0) for name in order})
    return sorted(order, key=lambda name: name != work.wanted_replica)


def _demote_busy(order: list[str], loads: Mapping[str, int]) -> list[str]:
    busy = min(loads.values()) + _BUSY_CALLS
    return sorted(order, key=lambda name: max(loads[name], busy))


class PrefixRouter(FIFOMixin, RequestRouter):
    """Prefers the replica whose cache holds the start of a call's text."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._heavy_calls: dict[object, tuple[ReplicaID, int]] = {}
        """The replica and weight of each call that is worth several, where Serve counts one."""
        self._dead_replicas: set[str] = set()
        """Their engines have died, but Serve lists them until its health checks fail."""
        self._watching: set[Future[None]] = set()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        for id_ in self.curr_replicas.keys() - {replica.replica_id for replica in replicas}:
            self._watch(self.curr_replicas[id_])
        super().update_replicas(replicas)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        if replica := self.curr_replicas.get(replica_id):
            self._watch(replica)
        super().on_replica_actor_died(replica_id)

    def _watch(self, replica: RunningReplica) -> None:
        watch = asyncio.run_coroutine_threadsafe(hang_up_once_dead(replica), self._event_loop)
        self._watching.add(watch)
        watch.add_done_callback(self._watching.discard)

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: ReplicaResult | None
    ) -> None:
        call = next(iter(pending_request.args), None)
        if result and isinstance(call, Work) and call.weight > 1:
            self._heavy_calls[key := object()] = replica_id, call.weight
            result.add_done_callback(lambda _: self._heavy_calls.pop(key, None))

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Serve tries the groups in order, and takes a group's shortest queue."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        call = next(iter(pending_request.args), None)
        if isinstance(call, Work):
            return self._rank(call, candidate_replicas)
        if pending_request.metadata.call_method == "locate":
            # A target is to learn of every drafter.
            return [[r] for r in random.sample(candidate_replicas, len(candidate_replicas))]
        return [candidate_replicas]

    def _rank(self, work: Work, candidates: list[RunningReplica]) -> list[list[RunningReplica]]:
        self._dead_replicas |= work.failed_replicas
        self._dead_replicas &= {r.replica_id.unique_id for r in candidates}
        live = [r for r in candidates if r.replica_id.unique_id not in self._dead_replicas]
        if not live:
            # Serve is about to kill them, and a call caught there would be blamed for the death.
            return []
        same_model = [r for r in live if r.replica_metadata.get("model_id") == work.model_id]
        replicas = {r.replica_id.unique_id: r for r in same_model or live}
        lengths = {
            n: self.replica_queue_len_cache.get(r.replica_id) or 0 for n, r in replicas.items()
        }
        weights = Counter[str]()
        for replica_id, weight in list(self._heavy_calls.values()):  # they end in another thread
            weights[replica_id.unique_id] += weight
        return [[replicas[name]] for name in rank_replicas(work, lengths, weights)]
