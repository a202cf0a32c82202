from dataclasses import replace

from deployments.cluster.packing import ShardPacker, ShardUnpacker
from tokentree.query import Fork, TreeQuery
from tokentree.shard import Shard

LARGE = TreeQuery(Fork((1, n), (2, 3)) for n in range(1000))
SHARD = Shard(list(range(12_000)), [[5], [6, 7]], [LARGE, TreeQuery([Fork((1,), (2,))])])


def test_large_parts_are_sent_and_unpickled_once():
    packer, unpacker = ShardPacker(), ShardUnpacker()
    (_, first), (_, second) = packer.pack(SHARD), packer.pack(SHARD)
    assert (len(first.parts), len(second.parts)) == (3, 1)
    one, other = unpacker.unpack(first), unpacker.unpack(second)
    assert (other.prefix, other.contexts) == (SHARD.prefix, SHARD.contexts)
    assert [query.forks for query in other.queries] == [query.forks for query in SHARD.queries]
    assert other.queries[0] is one.queries[0]


def test_a_replica_that_lacks_a_part_needs_the_whole_shard():
    packer, unpacker = ShardPacker(), ShardUnpacker()
    packer.pack(SHARD)
    whole, lean = packer.pack(SHARD)
    assert unpacker.unpack(lean) is None
    assert unpacker.unpack(whole).prefix == unpacker.unpack(lean).prefix == SHARD.prefix


def test_callers_with_different_salts_share_no_parts():
    packer = ShardPacker()
    ours, theirs = (packer.pack(replace(SHARD, cache_salt=salt))[1] for salt in "ab")
    assert len(theirs.parts) == 3
    assert ours.parts.keys().isdisjoint(theirs.parts)
