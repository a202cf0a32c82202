from collections import Counter
from unittest.mock import Mock

from ray.serve._private.common import DeploymentHandleSource, DeploymentID
from ray.serve.request_router import ReplicaID

from deployments.cluster.packing import ShardPacker
from deployments.messages import ShardWork
from deployments.router.placement import PrefixRouter, rank_replicas
from tokentree.shard import Shard

IDLE = dict.fromkeys("abcd", 0)


def pack(prefix):
    return ShardPacker().pack(Shard(prefix, [], []))[0]


def rank(prefix, queue_lengths=IDLE, number=0, **heavy_weights):
    return rank_replicas(
        ShardWork(pack([prefix]), 0, 0, number=number), queue_lengths, heavy_weights
    )


def test_prefixes_spread_evenly_and_a_new_replica_takes_only_its_share():
    before = [rank(prefix)[0] for prefix in range(1000)]
    after = [rank(prefix, IDLE | {"e": 0})[0] for prefix in range(1000)]
    assert all(200 < count < 300 for count in Counter(before).values())
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"e"}


def test_a_shard_spills_only_when_its_replica_is_busy():
    home, second, *_ = rank(7)
    assert rank(7, IDLE | {home: 2})[0] == home
    assert rank(7, IDLE | {home: 3})[0] == second
    assert rank(7, dict.fromkeys(IDLE, 50) | {home: 52})[0] == home


def test_a_large_jobs_shards_reach_every_replica():
    assert Counter(rank(7, number=number)[0] for number in range(16)) == dict.fromkeys(IDLE, 4)


def test_a_replica_with_a_heavy_call_is_avoided_whatever_the_queues_last_were():
    home, *others = rank(7)
    assert rank(7, dict.fromkeys(others, 9) | {home: 1}, **{home: 3})[-1] == home


async def test_once_one_call_has_met_a_dead_engine_all_wait_for_a_live_one():
    target = DeploymentID("Target")
    router = PrefixRouter(target, DeploymentHandleSource.REPLICA)

    async def choose(listed, failed=""):
        work = ShardWork(pack([]), 0, 0, failed_replicas=frozenset(failed))
        replicas = [Mock(replica_id=ReplicaID(name, target)) for name in listed]
        groups = await router.choose_replicas(replicas, Mock(args=[work]))
        return [replica.replica_id.unique_id for (replica,) in groups]

    assert await choose("ab", failed="a") == await choose("ab") == ["b"]
    assert await choose("ab", failed="b") == await choose("ab") == []
    assert await choose("bc") == ["c"]
