import httpx
import pytest
from fastapi import FastAPI
from ray import serve

from tests.support.cluster import SCHEMA, App, hash_args, make_contexts, probabilities
from tests.support.hash_app import build_component
from tests.support.hashes import HashScorer
from tests.support.replay import assert_replays
from tests.support.servers import wait_for
from treeserve import DeadlineError, DecisionRequest, DecisionResponse, InvalidRequestError


def assert_error(response, code, message):
    assert response.status_code == code
    error = response.json()["error"]
    assert (error.keys(), error["code"]) == ({"code", "type", "message"}, code)
    assert message in error["message"]


def test_the_short_route_takes_half_an_emoji(app):
    body = rb'{"contexts": ["cut \ud83d"], "schema": {"urgent": {"type": "boolean"}}, "model": "x"}'
    assert "urgent" in app.http.post("/decision", content=body).json()["results"][0]["decision"]


def test_a_cache_key_partitions_the_cache(app):
    def count_cached(key):
        question = {"type": "predicate", "instructions": "Is it late?"}
        body = {"input": "It is late.", "instructions": None, "questions": [question]}
        reply = app.http.post("/v1/decisions", json=body | {"prompt_cache_key": key})
        return reply.json()["usage"]["input_tokens_details"]["cached_tokens"]

    wait_for(lambda: count_cached("first") and count_cached(None), seconds=60)
    assert count_cached("second") == 0


def test_models_and_health(app):
    assert [card["id"] for card in app.http.get("/v1/models").json()["data"]] == ["tiny"]
    assert app.http.get("/health").json() == {"status": "ok"}
    assert app.openai.models.retrieve("tiny").id == "tiny"
    assert_error(app.http.get("/v1/models/some/other"), 404, "'some/other' does not exist")
    for path in ("/health", "/v1/models", "/v1/models/tiny", "/", "/docs"):
        response = app.http.head(path)
        assert (response.status_code, response.content) == (200, b"")


def test_errors_have_one_shape_and_the_next_request_is_answered(app):
    too_large = b" " * (16 * 2**20 + 1)
    assert_error(app.post(["fine"] * 200 + ["~" * 3000]), 400, "contexts[200] has 3,000 tokens")
    assert_error(app.post(["~" * 1000] * 1000), 400, "the queue holds 1,000,000")
    assert_error(app.http.post("/v1/decision", content=b"{"), 400, "not valid JSON")
    assert_error(app.http.post("/v1/decision", content=too_large), 413, "16,777,216 bytes")
    assert_error(app.http.post("/v1/decision", content=iter([too_large])), 413, "16,777,216 bytes")
    assert_error(app.http.get("/v1/decision"), 405, "Method Not Allowed")
    assert_error(app.post(make_contexts(2000), timeout_ms=1), 504, "within 1 ms")
    assert app.decide(["fine"])["results"][0]["decision"]


def test_the_key_guards_all_but_health_and_the_docs(app):
    with httpx.Client(base_url=app.http.base_url, timeout=60) as stranger:
        for path in ("/health", "/docs", "/docs/swagger-ui.css", "/openapi.json"):
            assert stranger.get(path).status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            assert_error(stranger.get("/v1/models", headers=headers), 401, "API key")
            for path in ("/v1/decision", "/decision"):
                assert_error(stranger.post(path, headers=headers), 401, "API key")


@pytest.mark.parametrize(
    ("origin", "is_allowed"), [("https://app.example", True), ("https://other.example", False)]
)
def test_only_configured_origins_pass_a_preflight(app, origin, is_allowed):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    response = httpx.options(f"{app.url}/v1/decision", headers=headers, timeout=60)
    assert response.headers.get("Access-Control-Allow-Origin") == (origin if is_allowed else None)


def test_a_handle_takes_and_returns_the_models_of_http(app):
    handle, contexts = serve.get_app_handle("treeserve"), make_contexts(3)
    expected = pytest.approx(probabilities(app.decide(contexts)), abs=1e-5)
    for request in (
        DecisionRequest(schema=SCHEMA, contexts=contexts),
        {"schema": SCHEMA, "contexts": contexts},
    ):
        response = handle.decide.remote(request).result()
        assert isinstance(response, DecisionResponse)
        assert probabilities(response.model_dump()) == expected


def test_a_handle_raises_typed_errors(app):
    decide = serve.get_app_handle("treeserve").decide
    with pytest.raises(InvalidRequestError, match="schema: Field required"):
        decide.remote({"contexts": ["a"]}).result()
    with pytest.raises(DeadlineError) as caught:
        decide.remote({"schema": SCHEMA, "contexts": make_contexts(2000), "timeout_ms": 1}).result()
    assert (caught.value.code, caught.value.message) == (504, "no answer within 1 ms (timeout_ms)")


def test_logs_hold_the_request_id_and_none_of_the_users_text(app, cluster):
    secret = "Zx81" + "private"
    bad = {"contexts": [secret], "schema": {secret: {"choices": [secret, secret]}}}
    with pytest.raises(InvalidRequestError, match=secret):
        serve.get_app_handle("treeserve").decide.remote(bad).result()
    assert secret in app.http.post("/v1/decision", json=bad).text
    request_id = app.post([secret], instructions=secret).headers["X-Request-Id"]
    wait_for(
        lambda: f"{request_id} -- POST /under/v1/decision 200" in cluster.read_logs(), seconds=60
    )
    assert "Request failed with 400" in cluster.read_logs()
    assert secret not in cluster.read_logs()


def test_metrics_reach_prometheus(app, cluster):
    app.decide(make_contexts(20))
    app.post([""])
    wait_for(lambda: sum(cluster.read_metric("decisions_total")) >= 20, seconds=60)
    wait_for(lambda: cluster.read_metric("requests_total", code="400"), seconds=60)
    wait_for(lambda: cluster.read_metric("queued_tokens") == [0], seconds=60)
    for name in ("latency_seconds_count", "prefix_tokens_total", "prefix_cached_tokens_total"):
        assert wait_for(lambda name=name: sum(cluster.read_metric(name)), seconds=60) > 0


def test_whole_floats_are_integers(app):
    keys = {"timeout_ms": 60_000.0, "permutations": 2.0, "top_probabilities": 1.0}
    assert len(probabilities(app.decide(["a"], **keys))) == len(SCHEMA)
    assert_error(
        app.post(["a"], timeout_ms=2.5), 400, "timeout_ms: Input should be a valid integer"
    )


def test_health_does_not_wait_for_the_routers_threads(app, hash_model):
    with hash_model.holding():
        app.ask_all("Router", "occupy_threads")
        assert app.post(["a"], timeout_ms=200).status_code == 504
        assert app.http.get("/health", timeout=60).status_code == 200


def test_another_application_can_bind_ours(cluster, hash_model):
    api = FastAPI()

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    @serve.ingress(api)
    class Host:
        def __init__(self, treeserve):
            self.treeserve = treeserve

        @api.post("/v1/decision")
        async def relay(self, request: dict):
            return (await self.treeserve.decide.remote(request)).model_dump()

    component = build_component({"target": hash_args(hash_model)})
    serve.run(Host.bind(component), name="host", route_prefix="/host")
    response = App("host", cluster.port, prefix="/host").decide(["a", "b"], trace=True)
    serve.delete("host", _blocking=False)
    assert_replays(response, HashScorer().next_logprobs)


def test_a_body_that_stops_halfway_gets_a_408_and_its_connection_is_closed(app):
    with app.left_open("/v1/decision", {"schema": SCHEMA}, num_bytes=10) as connection:
        connection.settimeout(60)
        reply = connection.makefile().read()  # to the connection's end
    assert reply.startswith("HTTP/1.1 408")
    assert "the body stopped after 10 bytes" in reply
