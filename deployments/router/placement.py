"""Which replica gets a call."""

import hashlib
import random
from collections.abc import Mapping

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from deployments.messages import DraftCall, Work

SHARDS_PER_BUDGET = 2
"""A replica that has this many more calls than another counts as busy."""


def rank_replicas(work: Work, queue_lengths: Mapping[str, int]) -> list[str]:
    """Best first. Every router gives a prefix the same order, which new replicas hardly change."""
    prefix = hashlib.sha256(work.prefix).digest()
    order = sorted(queue_lengths, key=lambda name: hashlib.sha256(prefix + name.encode()).digest())
    # A job's shards leave together, before any queue shows them, so they are dealt out by number.
    first = work.number // SHARDS_PER_BUDGET % len(order)
    busy = min(queue_lengths.values()) + SHARDS_PER_BUDGET
    return sorted(order[first:] + order[:first], key=lambda name: max(queue_lengths[name], busy))


class PrefixRouter(FIFOMixin, RequestRouter):
    """Prefers the replica whose cache holds the start of a call's text."""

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
        if isinstance(call, DraftCall):
            # Between rounds a drafter's queue is empty, so its length says nothing of its load.
            replicas = random.sample(candidate_replicas, len(candidate_replicas))
            replicas.sort(key=lambda replica: replica.replica_id.unique_id != call.replica_id)
            return [[replica] for replica in replicas]
        return [candidate_replicas]

    def _rank(self, work: Work, candidates: list[RunningReplica]) -> list[list[RunningReplica]]:
        fit = [r for r in candidates if r.replica_id.unique_id not in work.failed_replicas]
        same_model = [r for r in fit if r.replica_metadata.get("model_id") == work.model_id]
        replicas = {r.replica_id.unique_id: r for r in same_model or fit or candidates}
        lengths = {
            n: self.replica_queue_len_cache.get(r.replica_id) or 0 for n, r in replicas.items()
        }
        return [[replicas[name]] for name in rank_replicas(work, lengths)]
