"""Generation and verification through the router, with the `openai` client and by handle."""

import json
import os
from functools import partial

import numpy as np
import openai
import psutil
import pytest
import ray
from ray import serve

from tests.support.cluster import IDLE
from tests.support.generation import completion, tokens
from tests.support.models import VOCAB_SIZE
from tests.support.servers import is_alive, wait_for
from treeserve import InvalidRequestError, VerifyRequest, VerifyResponse

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "seed": 1}


def test_a_streamed_chat_equals_a_whole_one(app):
    create = app.openai.chat.completions.create
    whole = create(**CHAT, max_completion_tokens=40, n=2)
    *chunks, last = create(
        **CHAT, max_completion_tokens=40, n=2, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        deltas = [c.delta for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(delta.content or "" for delta in deltas) == choice.message.content
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_a_tool_call(app):
    parameters = {
        "type": "object",
        "properties": {"unit": {"enum": ["s", "min"]}},
        "required": ["unit"],
        "additionalProperties": False,
    }
    response = app.openai.chat.completions.create(
        **CHAT,
        tools=[
            {
                "type": "function",
                "function": {"name": "timer", "parameters": parameters, "strict": True},
            }
        ],
        tool_choice={"type": "function", "function": {"name": "timer"}},
    )
    [call] = response.choices[0].message.tool_calls
    assert call.function.name == "timer"
    assert json.loads(call.function.arguments)["unit"] in ("s", "min")


def test_a_reply_goes_back_into_the_chat_with_its_nulls(app):
    create = partial(app.openai.chat.completions.create, **CHAT, max_completion_tokens=4)
    call = {"id": "1", "type": "function", "function": {"name": "timer", "arguments": "{}"}}
    reply = create().choices[0].message.model_dump() | {"content": None, "name": None}
    turns = [
        reply,
        reply | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": None},
    ]
    plain = [
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
    ]
    first, second = (create(messages=[*CHAT["messages"], *own]) for own in (turns, plain))
    assert first.usage.prompt_tokens == second.usage.prompt_tokens
    assert first.choices[0].message.content == second.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_clients_own(app, cluster, stream):
    def create(**keys):
        app.openai.chat.completions.create(**CHAT | keys, stream=stream)

    secret = "Qk47" + "private"
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        create(model="other")
    with pytest.raises(openai.BadRequestError, match="top_p"):
        create(top_p=7)
    with pytest.raises(openai.BadRequestError, match="vllm_xargs"):
        create(extra_body={"vllm_xargs": {"treeserve_tree": "x"}})
    with pytest.raises(openai.BadRequestError, match="use_beam_search"):
        create(extra_body={"use_beam_search": True, "speculation": True})
    with pytest.raises(openai.BadRequestError):
        create(extra_body={"structured_outputs": {"regex": f"({secret}"}})
    assert secret not in cluster.read_logs()


def test_handles_generate(app):
    handle, body = serve.get_app_handle("treeserve"), completion(max_tokens=12)
    expected = tokens(app.complete(body))
    assert tokens(handle.complete.remote(body).result()) == expected
    chunks = handle.options(stream=True).stream_completion.remote(body)
    assert [token for chunk in chunks for token in tokens(chunk)] == expected
    chat = CHAT | {"max_completion_tokens": 5}
    assert handle.chat.remote(chat).result()["usage"]["completion_tokens"] == 5
    *_, last = handle.options(stream=True).stream_chat.remote(chat)
    assert last["choices"][0]["finish_reason"] == "length"


def test_a_batch_to_verify_has_a_seed_and_temperature_each(app):
    samplings = [{"seed": 1}, {"seed": 2, "temperature": 0.5}, {"seed": 3, "temperature": 0}]
    truths = [tokens(app.complete(completion(prompt=[5, 6], max_tokens=4, **s))) for s in samplings]
    batch = [
        {"prompt_token_ids": [5, 6], "paths": [[], truth[:3]]} | sampling
        for truth, sampling in zip(truths, samplings, strict=True)
    ]
    responses = app.http.post("/v1/verify", json=batch).json()
    assert [(r["token_ids"], r["best_path"]) for r in responses] == [(t, 1) for t in truths]
    assert app.http.post("/v1/verify", json=batch[0]).json()["token_ids"] == truths[0]
    refused = app.http.post("/v1/verify", json=[batch[0], batch[0] | {"paths": [[VOCAB_SIZE]]}])
    assert refused.status_code == 400
    assert "[1].paths[0]: the token id 512" in refused.json()["error"]["message"]


def test_draft_logits_by_array_and_by_reference(app, model):
    @ray.remote(num_cpus=0)
    class Owner:
        def put(self, value):
            return [ray.put(value)]

    def verify(logits):
        request = VerifyRequest(prompt_token_ids=[5, 6], paths=[[7]], draft_logits=logits, seed=1)
        return serve.get_app_handle("treeserve").verify.remote(request).result()

    logits, owner = model.next_logprobs([5, 6])[None].astype(np.float32), Owner.remote()
    [reference], [expired] = ray.get([owner.put.remote(logits) for _ in range(2)])
    for response in (verify(logits), verify(reference)):
        assert isinstance(response, VerifyResponse)
        assert response.accepted == 1
    process = psutil.Process(ray.get(owner.__ray_call__.remote(lambda _: os.getpid())))
    ray.kill(owner)
    wait_for(lambda: not is_alive(process))
    with pytest.raises(InvalidRequestError, match="draft_logits: the reference"):
        # The node's store drops a dead owner's objects a moment later.
        wait_for(lambda: not verify(expired), seconds=60)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_both_engines(app, cluster, stream):
    def count_left():
        return sum(cluster.read_metric("requests_total", kind="completion", code="499"))

    def count_drafting():
        return app.loads("Draft")[0]["running_sequences"]

    wait_for(lambda: app.loads() == [IDLE] and not count_drafting())
    num_left = count_left()
    with app.left_open("/v1/completions", completion(max_tokens=2000, n=8, stream=stream)):
        # The drafter alone may still report an earlier request.
        wait_for(lambda: app.loads()[0]["running_sequences"] and count_drafting())
    wait_for(lambda: app.loads() == [IDLE] and not count_drafting())
    wait_for(lambda: count_left() > num_left, seconds=60)


def test_metrics_reach_prometheus(app, cluster):
    app.complete(completion())
    histograms = ("draft_length", "first_token_seconds", "token_gap_seconds")
    for name in (
        "accepted_tokens_total",
        "generated_tokens_total",
        *(f"{h}_sum" for h in histograms),
    ):
        assert wait_for(lambda name=name: sum(cluster.read_metric(name)), seconds=60) > 0
