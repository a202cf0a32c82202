"""A LoRA adapter beside its model, on two ranks and with a drafter."""

import json

import openai
import pytest
import torch

from tests.support.cluster import API_KEY, SCHEMA, make_contexts
from tests.support.command import one_line, treeserve
from tests.support.generation import completion, tokens
from tests.support.replay import assert_replays

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the app has no adapter there")


def test_a_decision_takes_the_adapter_that_it_names(app, model, adapted):
    contexts = make_contexts(3)
    for name, own in [("legal", adapted), ("tiny", model), ("legal", adapted)]:
        response = app.decide(contexts, model=name, trace=True)
        assert_replays(response, own.next_logprobs, 1e-4)
        assert response["model"] == ("legal" if own is adapted else "tiny")
        assert ("adapter" in response["weights"]["target"]) == (own is adapted)


def test_a_misspelt_adapter_is_not_found_but_the_sdks_keep_their_vendors_names(app):
    state = {"state": "a", "questions": {"late": {"type": "noul"}}}
    input_ = {"input": "a", "questions": [{"type": "predicate", "instructions": "Late?"}]}
    decision = {"contexts": ["a"], "schema": SCHEMA}
    bodies = {"/v1/decision": decision, "/v1/systemone": state, "/v1/decisions": input_}
    for path, body in bodies.items():
        response = app.http.post(path, json=body | {"model": "legl"})
        assert response.status_code == 404
        assert "has 'tiny', 'legal'" in response.text
    for path, name in [("/v1/systemone", "jev-latest"), ("/v1/decisions", "gpt-6-luna")]:
        assert app.http.post(path, json=bodies[path] | {"model": name}).json()["model"] == "tiny"


def test_a_drafted_text_is_the_adapters(app, adapted):
    text = [5, 6, 7] * 8
    body = completion(model="legal", prompt=list(text), temperature=0, max_tokens=12)
    for _ in range(12):
        text.append(int(adapted.next_logprobs(text).argmax()))
    assert tokens(app.complete(body)) == text[-12:]
    assert tokens(app.complete(body | {"model": "tiny"})) != text[-12:]


def test_a_chat_finds_the_adapter_among_the_models(app):
    cards = [(card.id, getattr(card, "parent", None)) for card in app.openai.models.list()]
    assert cards == [("tiny", None), ("legal", "tiny")]

    def chat(model):
        messages = [{"role": "user", "content": "Hello"}]
        keys = {"temperature": 0, "max_completion_tokens": 8}
        return app.openai.chat.completions.create(model=model, messages=messages, **keys)

    plain, legal = chat("tiny"), chat("legal")
    assert legal.model == "legal"
    assert legal.choices[0].message.content != plain.choices[0].message.content
    with pytest.raises(openai.NotFoundError, match="has 'tiny', 'legal'"):
        chat("medical")


def test_a_command_refuses_an_adapter_that_the_server_lacks(app, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    (tmp_path / "rows.txt").write_text("Charged twice.")
    command = ["decide", "schema.json", "rows.txt", "--url", app.url, "--adapter", "medical"]
    process = treeserve(*command, cwd=tmp_path, env={"TREESERVE_API_KEY": API_KEY})
    assert "no adapter is named 'medical'; the server has 'legal'" in one_line(process)
