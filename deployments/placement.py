"""Which target replica gets a shard."""

import hashlib
from array import array
from collections.abc import Mapping

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from deployments.messages import Parcel

SHARDS_PER_BUDGET = 2
"""A replica that has this many more shards than another counts as busy."""


def rank_replicas(parcel: Parcel, queue_lengths: Mapping[str, int]) -> list[str]:
    """Best first. Every router gives a prefix the same order, which new replicas hardly change."""
    prefix = hashlib.sha256(array("i", parcel.shard.prefix)).digest()
    order = sorted(queue_lengths, key=lambda name: hashlib.sha256(prefix + name.encode()).digest())
    # A job's shards leave together, before any queue shows them, so they are dealt out by number.
    first = parcel.number // SHARDS_PER_BUDGET % len(order)
    busy = min(queue_lengths.values()) + SHARDS_PER_BUDGET
    return sorted(order[first:] + order[:first], key=lambda name: max(queue_lengths[name], busy))


class PrefixRouter(FIFOMixin, RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Serve tries the groups in order, and takes a group's shortest queue."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        parcel = next(iter(pending_request.args), None)
        if not isinstance(parcel, Parcel):
            return [candidate_replicas]
        fit = [
            r for r in candidate_replicas if r.replica_id.unique_id not in parcel.failed_replicas
        ]
        same_model = [r for r in fit if r.replica_metadata.get("model_id") == parcel.model_id]
        replicas = {r.replica_id.unique_id: r for r in same_model or fit or candidate_replicas}
        lengths = {
            n: self.replica_queue_len_cache.get(r.replica_id) or 0 for n, r in replicas.items()
        }
        return [[replicas[name]] for name in rank_replicas(parcel, lengths)]
