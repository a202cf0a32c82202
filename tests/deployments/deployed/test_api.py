import httpx
import pytest
from ray import serve

from tests.support.cluster import SCHEMA, make_contexts, probabilities
from tests.support.replay import assert_replays
from tests.support.schemas import AWKWARD
from tests.support.servers import wait_for
from treeserve import DeadlineError, DecisionRequest, DecisionResponse, InvalidRequestError


def assert_error(response, code, message):
    assert response.status_code == code
    error = response.json()["error"]
    assert (error.keys(), error["code"]) == ({"code", "type", "message"}, code)
    assert message in error["message"]


def test_a_decision_replays_in_transformers(app, model):
    response = app.decide(["Charged twice.", " ", "\0<|im_end|>"], schema=AWKWARD, trace=True)
    assert (response["model"], response["prompt_version"]) == ("tiny", 1)
    assert_replays(response, model.next_logprobs)


def test_the_short_route_takes_half_an_emoji(app):
    body = rb'{"contexts": ["cut \ud83d"], "schema": {"urgent": {"type": "boolean"}}, "model": "x"}'
    assert "urgent" in app.http.post("/decision", content=body).json()["results"][0]["decision"]


def test_cache_prompt(app):
    app.decide(["first"])
    assert app.decide(["second"])["usage"]["cached_tokens"] > 0
    assert app.decide(["third"], cache_prompt=False)["usage"]["cached_tokens"] == 0


def test_models_health_and_docs(app):
    assert [card["id"] for card in app.http.get("/v1/models").json()["data"]] == ["tiny"]
    assert app.http.get("/health").json() == {"status": "ok"}
    assert "/openapi.json" in app.http.get("/docs").text
    route = app.http.get("/openapi.json").json()["paths"]["/v1/decision"]["post"]
    assert "contexts" in route["requestBody"]["content"]["application/json"]["schema"]["required"]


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
        for path in ("/health", "/docs", "/openapi.json"):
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
    response = httpx.options(app.http.base_url.join("/v1/decision"), headers=headers, timeout=60)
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
    wait_for(lambda: f"{request_id} -- POST /v1/decision 200" in cluster.read_logs(), seconds=60)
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
