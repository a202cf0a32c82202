import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.cluster import API_KEY, IDLE, SCHEMA, probabilities
from tests.support.servers import SCRIPTS, is_alive, wait_for

# None of these ends while the model is holding, unless it is cancelled.
BULK = [f"HOLD {n} " + "~" * 150 for n in range(200)]


def is_busy(app):
    return all(load["running_sequences"] for load in app.loads())


def is_idle(app):
    return app.loads() == [IDLE, IDLE]


def test_a_disconnect_cancels_every_shard(app, cluster, hash_model):
    with hash_model.holding():
        with app.left_open("/v1/decision", {"schema": SCHEMA, "contexts": BULK}):
            wait_for(lambda: is_busy(app))
        wait_for(lambda: is_idle(app), seconds=60)
        wait_for(lambda: cluster.read_metric("requests_total", kind="decision", code="499"), 60)


def test_a_deadline_cancels_every_shard(app, hash_model):
    with ThreadPoolExecutor() as pool, hash_model.holding():
        late = pool.submit(app.post, BULK, timeout_ms=3000)
        wait_for(lambda: is_busy(app), seconds=60)
        assert late.result().status_code == 504
        wait_for(lambda: is_idle(app), seconds=60)


def test_a_small_request_overtakes_a_bulk_job(app, hash_model):
    with ThreadPoolExecutor() as pool, hash_model.holding():
        bulk = pool.submit(app.decide, BULK)
        wait_for(lambda: is_busy(app))
        assert app.decide(["small"], timeout_ms=60_000)["results"][0]["decision"]
    assert len(bulk.result()["results"]) == len(BULK)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_replica_that_fails_mid_job_loses_nothing_and_is_replaced(
    app, cluster, hash_model, fault
):
    wait_for(lambda: len(app.replicas()) == 2)
    num_retries = sum(cluster.read_metric("shard_retries_total"))
    expected = probabilities(app.decide(BULK[:40]))
    with ThreadPoolExecutor() as pool, hash_model.holding():
        job = pool.submit(app.decide, BULK[:40])
        replica = psutil.Process(wait_for(lambda: max(app.ask_all("Target", "find_pid_if_busy"))))
        getattr(replica, fault)()
        wait_for(lambda: not is_alive(replica), seconds=120)
    assert probabilities(job.result()) == expected
    wait_for(lambda: sum(cluster.read_metric("shard_retries_total")) > num_retries, seconds=60)
    wait_for(lambda: len([r for r in app.replicas() if r["pid"] != replica.pid]) == 2)
    assert app.http.get("/health").status_code == 200


def test_an_input_that_kills_engines_kills_three_however_often_it_is_sent(app, cluster):
    def count_deaths():
        logs = (cluster.logs / "serve").glob("replica_treeserve_Target_*")
        return sum("the engine is dead" in path.read_text() for path in logs)

    before = count_deaths()
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match="3 replicas died") as caught:
            app.chat("CRASH")
        assert caught.value.response.headers["X-Should-Retry"] == "false"
        assert caught.value.status_code == 503
    assert app.decide(["fine"])["results"][0]["decision"]
    assert count_deaths() - before == 3


def test_a_drafter_that_was_killed_is_used_again_once_it_is_back(app):
    def is_used():
        has_drafts = any(chunk.was_drafted for chunk in app.chat())
        return has_drafts, app.decide(["a"], cascade=0.0)["results"][0]["answered_by"] == "draft"

    wait_for(lambda: all(is_used()))
    drafter = psutil.Process(app.replicas("Draft")[0]["pid"])
    drafter.kill()
    wait_for(lambda: not is_alive(drafter))
    wait_for(lambda: all(is_used()), seconds=120)


def test_a_command_outlives_the_router(app, hash_model, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "in.txt").write_text("\n".join(BULK[:20]))
    command = [SCRIPTS / "treeserve", "decide", "schema.json", "in.txt", "--url", app.url]
    env = os.environ | {"TREESERVE_API_KEY": API_KEY}
    with hash_model.holding():
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE)
        wait_for(lambda: any(load["running_sequences"] for load in app.loads()))
        router = psutil.Process(app.replicas("Router")[0]["pid"])
        router.kill()
        wait_for(lambda: not is_alive(router))
    assert len(process.communicate()[0].splitlines()) == 1 + 20
    assert process.returncode == 0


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
    contexts = ["~" * 1400] * (app.args["router"]["max_queued_tokens"] // 10_000)
    with ThreadPoolExecutor(40) as pool:
        responses = list(pool.map(app.post, [contexts] * 120))
    assert {response.status_code for response in responses} == {200, 429}
    for response in responses:
        if response.status_code == 429:
            assert response.headers["Retry-After"] == "1"
            assert "max_queued_tokens" in response.json()["error"]["message"]
        else:
            assert len(response.json()["results"]) == len(contexts)
