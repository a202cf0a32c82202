"""Seeded property tests: whatever JSON a route is sent, it answers or names the mistake."""

import json
import re
from copy import deepcopy
from functools import cache, reduce

import httpx
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from deployments.formats.rerank import RerankRequest
from speculative.request import VerifyRequest
from treeserve_client.wire.embeddings import EmbeddingRequest
from treeserve_client.wire.request import DecisionRequest, Task

OURS = ["prediction", "speculation"]
KEYS = {
    "/v1/decision": [field.alias or name for name, field in DecisionRequest.model_fields.items()],
    "/v1/task": [field.alias or name for name, field in Task.model_fields.items()],
    "/v1/systemone": ["model", "assets", "state", "questions"],
    "/v1/decisions": ["model", "input", "questions", "prompt_cache_options"],
    "/v1/completions": [*CompletionRequest.model_fields, *OURS],
    "/v1/chat/completions": [*ChatCompletionRequest.model_fields, *OURS],
    "/v1/embeddings": list(EmbeddingRequest.model_fields),
    "/v1/rerank": list(RerankRequest.model_fields),
    "/v1/verify": list(VerifyRequest.model_fields),
}
DEEP = reduce(lambda inner, _: [inner], range(500), [])
NUMBERS = [0, -1, 2, 2.0, 0.001, 1e-300, 1e300, 2**31, 2**63 - 1, 2**64, -(2**64), float("nan")]
SCALARS = st.sampled_from([None, True, False, "", "a", "text", "\ud800", "\0", *NUMBERS])
NAMES = st.sampled_from(["", "a", "0", "type", "text", "role", "content", "\ud800"])
VALUES = st.just(DEEP) | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
INTERNALS = re.compile(
    r"Traceback|object has no attribute|not subscriptable|\.py\b|function-|\.list\["
)


@pytest.fixture(scope="module")
def http(server):
    headers = {"Authorization": f"Bearer {server.key}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        yield client


@cache
def get_document(http):
    return http.get("/openapi.json").json()


def get_example(http, path):
    body = get_document(http)["paths"][path]["post"]["requestBody"]
    example = deepcopy(body["content"]["application/json"]["example"])
    return {key: 2 if key.startswith("max_") else value for key, value in example.items()}


def list_places(node):
    """Each object or list inside `node`, with each of its keys."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(node, key), *list_places(node[key])]]


def test_every_route_is_covered_and_every_reference_resolves(http):
    document = get_document(http)
    assert {path for path, route in document["paths"].items() if "post" in route} == KEYS.keys()
    references = {node[key] for node, key in list_places(document) if key == "$ref"}
    assert references <= {f"#/components/schemas/{n}" for n in document["components"]["schemas"]}


@pytest.mark.parametrize("path", KEYS)
def test_each_documented_example_is_answered(http, path):
    assert http.post(path, json=get_example(http, path)).status_code == 200


@pytest.mark.parametrize("path", KEYS)
@settings(max_examples=120, phases=[Phase.generate])
@given(data=st.data())
def test_no_body_gets_a_500_or_an_internal_message(http, path, data):
    body = get_example(http, path)
    places = list_places(body) + [(body, key) for key in KEYS[path]]
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = data.draw(VALUES)
    assume(not (str(key).startswith("max_") and node[key] is None))  # it would fill the window
    response = http.post(path, content=json.dumps(body))
    allowed = (200, 400, 504) if key == "timeout_ms" else (200, 400, 404, 422)
    assert response.status_code in allowed, (key, response.text)
    # TypeSafe's 422 has pydantic's own paths.
    assert response.status_code != 400 or not INTERNALS.search(response.text), (key, response.text)
