"""The real embedder in its own replica."""

import json
import os

import numpy as np
import psutil
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.cluster import API_KEY
from tests.support.command import treeserve
from tests.support.servers import wait_for
from tests.support.topics import SCHEMA, draw_rows, write_rows
from treeserve.local import DEFAULT_EMBEDDER

TEXTS = ["I want my money back", "The app keeps freezing", "Where is my package?"]


@pytest.fixture(scope="module")
def keys(deployed_app, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    write_rows(folder / "rows.csv", draw_rows(100))
    deployed_app.wait_until_running()
    arguments = f"calibrate schema.json rows.csv -o p.json --agreement 0.9 --url {deployed_app.url}"
    process = treeserve(
        *arguments.split(), cwd=folder, env=os.environ | {"TREESERVE_API_KEY": API_KEY}
    )
    assert process.returncode == 0, process.stderr
    return {"schema": SCHEMA, "calibration": json.loads((folder / "p.json").read_text())}


def test_openais_sdk_gets_the_librarys_vectors_in_order(app):
    texts = [f"{text} {n}" for n in range(100) for text in TEXTS] + [
        "long".ljust(300_000),
        "",
        "\0",
    ]
    response = app.openai.embeddings.create(model="any", input=texts)
    expected = SentenceTransformer(DEFAULT_EMBEDDER, device="cpu").encode(texts)
    assert np.allclose([row.embedding for row in response.data], expected, atol=1e-4)
    assert [row.index for row in response.data if row.truncated] == [300]
    [plain] = app.http.post("/v1/embeddings", json={"input": texts[0]}).json()["data"]
    assert plain["embedding"] == pytest.approx(expected[0], abs=1e-4)


def test_half_an_emoji_is_mended_as_in_a_decision(app):
    body = json.dumps({"input": ["Refund \ud83d", "Refund \ufffd"]})
    cut, mended = app.http.post("/v1/embeddings", content=body).json()["data"]
    assert cut["embedding"] == pytest.approx(mended["embedding"], abs=1e-4)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": []}, "input"),
        ({"input": ["a", 1]}, "input[1]"),
        ({"input": "a", "dimensions": 2}, "dimensions"),
        ([], "dict"),
    ],
)
def test_a_bad_request_names_its_key(app, body, cause):
    response = app.http.post("/v1/embeddings", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_it_answers_words_that_no_label_had_while_the_target_is_held(app, keys, hash_model):
    with hash_model.holding():
        results = app.decide([f"HOLD {text}" for text in TEXTS], **keys, cascade=0.0)["results"]
    assert [r["decision"]["team"] for r in results] == ["billing", "technical", "shipping"]
    assert {(r["answered_by"], r["model"]) for r in results} == {("embedder", DEFAULT_EMBEDDER)}


def test_abstentions_and_escalations_reach_prometheus(app, cluster, keys):
    def read_counts():
        by_field = [
            cluster.read_metric(f"{n}_total", field="team")
            for n in ("guarded_answers", "abstentions")
        ]
        others = [cluster.read_metric(f"{n}_total") for n in ("escalations", "cascaded_contexts")]
        return np.array([*map(sum, by_field + others)])

    before = read_counts()
    profile = json.loads(json.dumps(keys["calibration"]))
    holdout = profile["target"]["holdout"]["fields"]["team"]
    holdout["are_right"] = [False] * len(holdout["are_right"])
    app.decide(TEXTS, schema=SCHEMA, calibration=profile, max_error=0.2)
    app.decide([text for text, _ in draw_rows(2)], **keys, max_error=0.2)
    app.decide(TEXTS, cascade=1.0)
    wait_for(lambda: all(read_counts() - before >= [5, 3, 3, 3]), seconds=60)
    assert (read_counts() - before)[:2].tolist() == [5, 3]


def test_while_it_is_down_only_what_needs_it_fails(app, keys):
    [replica] = app.replicas("Embedder")
    process = psutil.Process(replica["pid"])
    process.suspend()
    try:
        assert app.decide(TEXTS)["results"][0]["decision"]
        response = app.post(TEXTS, **keys)
    finally:
        process.resume()
    assert response.status_code == 503
    assert (
        f"needs the embedder {DEFAULT_EMBEDDER}: none is up" in response.json()["error"]["message"]
    )
    wait_for(lambda: app.post(TEXTS, **keys).status_code == 200)
