"""These run last in this folder, and in this order: the last ends the server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.cluster import SCHEMA, make_contexts, probabilities
from tests.support.servers import is_alive, wait_for
from treeserve import Client


def test_a_frozen_engine_is_replaced_and_its_work_is_not_lost(server):
    def get_health():
        return httpx.get(f"{server.url}/health", timeout=60).status_code

    contexts, engine = make_contexts(24), server.find_engine()
    expected = probabilities({"results": server.decide(SCHEMA, contexts)})
    engine.suspend()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(server.decide, SCHEMA, contexts)
        wait_for(lambda: not is_alive(engine), seconds=60)
        wait_for(lambda: get_health() == 503, seconds=60)
        assert probabilities({"results": job.result()}) == pytest.approx(expected, abs=1e-4)
    assert get_health() == 200


def test_the_client_outlasts_a_router_that_listens_without_a_proxy(server):
    port = httpx.URL(server.url).port

    def find_listener():
        children = filter(is_alive, server.process.children(recursive=True))
        [listener] = [c for c in children if any(s.laddr.port == port for s in c.net_connections())]
        return listener

    with Client(server.url, api_key=server.key, max_retries=30) as client:
        [before] = client.decide(SCHEMA, ["Charged twice."])
        router = find_listener()
        assert "Router" in " ".join(router.cmdline())
        router.kill()
        [after] = client.decide(SCHEMA, ["Charged twice."])
    assert after.value == before.value
    assert find_listener() != router


def test_sigterm_lets_a_job_and_a_stream_finish_and_refuses_the_rest(server):
    def is_refused():
        body = {"schema": SCHEMA, "contexts": ["late"], "timeout_ms": 1}
        return server.post("/v1/decision", json=body).status_code == 503

    children = server.process.children(recursive=True)
    with ThreadPoolExecutor() as pool, server.streaming(max_tokens=300) as events:
        job = pool.submit(server.decide, SCHEMA, make_contexts(200))
        for _ in range(20):  # meanwhile the job arrives
            next(events)
        server.process.terminate()
        wait_for(is_refused, seconds=30)
        assert not job.done()
        assert httpx.get(f"{server.url}/health").status_code == 503
        *_, last, done = events
        assert '"finish_reason":"length"' in last
        assert done == "data: [DONE]"
        assert len(job.result()) == 200
    wait_for(lambda: not any(map(is_alive, [server.process, *children])), seconds=120)
