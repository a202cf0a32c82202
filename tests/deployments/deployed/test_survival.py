from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import IDLE, SCHEMA
from tests.support.servers import is_alive, spawned_by, wait_for

# About 950,000 tokens: most of the queue, and far more than is ever allowed to finish here.
BULK = [f"{n} " + "~" * 1400 for n in range(620)]


def is_busy(app):
    return all(load["queued_tokens"] for load in app.loads())


def test_a_disconnect_cancels_every_shard(app, cluster):
    wait_for(lambda: app.loads() == [IDLE, IDLE])
    with app.left_open("/v1/decision", {"schema": SCHEMA, "contexts": BULK}):
        wait_for(lambda: is_busy(app))
    wait_for(lambda: app.loads() == [IDLE, IDLE])
    # Had the job run on, it would have been counted as answered.
    wait_for(lambda: cluster.read_metric("requests_total", kind="decision", code="499"), seconds=60)
    wait_for(lambda: cluster.read_metric("queued_tokens") == [0], seconds=60)


def test_a_deadline_cancels_every_shard(app):
    assert app.post(BULK, timeout_ms=1500).status_code == 504
    wait_for(lambda: app.loads() == [IDLE, IDLE])


def test_a_small_request_overtakes_a_bulk_job(app):
    wait_for(lambda: app.loads() == [IDLE, IDLE])
    with ThreadPoolExecutor() as pool:
        bulk = pool.submit(app.decide, BULK[:200])
        wait_for(lambda: is_busy(app))
        app.decide(["small"])
        assert not bulk.done()
        assert len(bulk.result()["results"]) == 200


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_a_kill_under_load_loses_nothing_and_the_replica_is_replaced(app, cluster, victim):
    wait_for(lambda: len(app.replicas()) == 2)
    doomed = app.replicas()[0]
    replica = psutil.Process(doomed["pid"])
    [engine] = spawned_by(replica)
    num_retries = sum(cluster.read_metric("shard_retries_total"))
    with app.under_load():
        # Frozen first, until every client waits on it, so that it surely dies holding shards.
        engine.suspend()
        wait_for(lambda: sum(load["queued_tokens"] > 0 for load in app.loads()) == 1)
        (replica if victim == "replica" else engine).kill()
        wait_for(lambda: sum(cluster.read_metric("shard_retries_total")) > num_retries, seconds=60)
        wait_for(lambda: not is_alive(replica) and not is_alive(engine), seconds=60)
    wait_for(lambda: len([r for r in app.replicas() if r["pid"] != doomed["pid"]]) == 2)
    assert app.http.get("/health").status_code == 200


def test_a_config_update_under_load_loses_nothing(app):
    """To one replica, which must drain before its successor starts, of a renamed model."""
    old = {replica["pid"] for replica in app.replicas()}
    target = app.args["target"] | {"name": "renamed", "num_replicas": 1}
    router = {"num_replicas": 2, "max_queued_tokens": 20_000}
    with app.under_load(num_clients=2, num_contexts=24):
        app.deploy({"target": target, "router": router})
    assert old.isdisjoint(replica["pid"] for replica in app.replicas())
    assert len(app.replicas("Router")) == 2
    assert app.decide(["text"])["model"] == "renamed"


def test_a_flood_gets_only_answers_and_429s(app):
    contexts = BULK[: app.args["router"]["max_queued_tokens"] // 10_000]
    with ThreadPoolExecutor(40) as pool:
        responses = list(pool.map(app.post, [contexts] * 120))
    assert {response.status_code for response in responses} == {200, 429}
    for response in responses:
        if response.status_code == 429:
            assert response.headers["Retry-After"] == "1"
            assert "max_queued_tokens" in response.json()["error"]["message"]
        else:
            assert len(response.json()["results"]) == len(contexts)
