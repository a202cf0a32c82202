"""The manual's recipes, on a real server. Its weights are random, so any answer will do."""

import json

import pytest

from tests.support.schemas import ROOT


def load(name):
    return json.loads((ROOT / f"examples/recipes/{name}.json").read_text())


def send(server, path, body):
    return server.post(path, json=body).raise_for_status().json()["results"]


@pytest.mark.parametrize("name", ["guardrail", "extraction", "contract"])
def test_every_quote_is_at_its_offsets(server, name):
    body = load(name)
    body["schema"] = {name: spec | {"nullable": False} for name, spec in body["schema"].items()}
    [text], [result] = body["contexts"], send(server, "/v1/decision", body | {"evidence": 1})
    fields = result["fields"].values()
    quotes = [(own["value"], own) for own in fields if "start" in own]
    quotes += [(own["text"], own) for field in fields for own in field["evidence"]]
    assert quotes
    assert all(text[own["start"] : own["end"]] == quote for quote, own in quotes)


def test_a_judge_gives_one_verdict_in_either_order(server):
    body = load("judge")
    [row] = body["contexts"]
    body["contexts"].append(row | {"answers": row["answers"][::-1]})
    first, second = (own["fields"]["better"] for own in send(server, "/v1/decision", body))
    assert (first["value"], first["index"]) == (second["value"], 1 - second["index"])


def test_reranking_gives_the_best_documents_first(server):
    body = load("rerank")
    every = send(server, "/v2/rerank", body | {"top_n": None})
    scores = [own["relevance_score"] for own in every]
    assert (len(scores), scores) == (3, sorted(scores, reverse=True))
    best = [own["document"]["text"] for own in send(server, "/v1/rerank", body)]
    assert best == [body["documents"][own["index"]] for own in every[:2]]
    assert "documents" in server.post("/v1/rerank", json={"query": "a"}).json()["error"]["message"]


def test_a_shortlist_wakes_the_embedder(server):
    schema = {"kind": {"choices": [f"kind {n}" for n in range(600)]}}
    [result] = server.decide(schema, ["My card"])
    assert result["fields"]["kind"]["shortlist"] == len(result["fields"]["kind"]["probabilities"])
