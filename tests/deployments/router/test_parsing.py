import json
import math
import re
from functools import reduce

import pytest

from deployments.router.parsing import read_generation, read_verify_batch
from treeserve_client.wire.errors import InvalidRequestError

HALF = "\ud800"
TEXT = {"type": "text", "text": "Hi"}


def read_chat(content="Hi", **keys):
    body = {"messages": [{"role": "user", "content": content}]} | keys
    return read_generation(body, ["tiny"], is_chat=True, stream=False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"content": [TEXT | {"uuid": "1"}]}, "messages[0].content[0].uuid: unknown key"),
        ({"content": [TEXT | {"image_url": "x"}]}, "content[0].image_url: unknown key"),
        ({"content": [{"image_url": "x"}]}, "content[0]: only text content is served"),
        ({"content": [{"type": "text"}]}, "a part of type text needs the key text"),
        ({"content": TEXT}, "messages[0].content: must be a string or a list of parts"),
        ({"content": None}, "messages[0]: content is null"),
        ({"content": []}, "messages[0]: content is an empty list"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role: Field required"),
        ({"tools": reduce(lambda inner, _: [inner], range(500), [])}, "more than 100 levels"),
        ({"tools": [0] * 300_000}, "300,005 values, apart from a prompt's valid token ids"),
        ({"prompt": [[-1] * 300_000]}, "the limit is 300,000"),
        ({"stop": [HALF]}, "stop: holds half of a surrogate pair"),
        ({"logprobs": HALF}, "logprobs: holds half of a surrogate pair"),
        ({"prediction": {"type": "content", "content": HALF}}, "prediction: holds half"),
        ({HALF: 1}, "\\ud800: holds half"),
        ({"top_k": 2**64}, "top_k: the number does not fit 64 bits"),
        ({"top_k": 1e30}, "top_k: the number does not fit 64 bits"),
        ({"temperature": float("nan")}, "temperature: the number is not finite"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_chat_gets_a_plain_message(keys, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)) as caught:
        read_chat(**keys)
    assert json.loads(caught.value.to_response().model_dump_json())["error"]["code"] == 400


def test_what_sdks_send_is_taken():
    call = {"role": "assistant", "content": [], "tool_calls": []}
    hinted = {"role": "user", "content": [TEXT | {"cache_control": {"type": "ephemeral"}}]}
    messages = read_chat(messages=[hinted, call, call | {"content": None}]).body["messages"]
    assert messages == [hinted, call, {"role": "assistant", "tool_calls": []}]
    assert read_chat(logit_bias={"5": -math.inf}).body["logit_bias"] == {"5": -math.inf}


@pytest.mark.parametrize("prompt", [[1] * 400_000, [[1] * 200_000] * 2], ids=["one", "two"])
def test_a_prompts_token_ids_are_not_counted_as_values(prompt):
    assert read_generation({"prompt": prompt}, ["tiny"], False, False).body["prompt"] == prompt


def test_a_null_key_is_unset():
    plain = read_chat([TEXT]).body
    assert read_chat([TEXT | {"image_url": None}], echo=None, prediction=None).body == plain
    [request] = read_verify_batch({"prompt_token_ids": [1], "paths": [[3]], "temperature": None})
    assert request.temperature == 1


def test_a_cache_key_becomes_a_salt_that_vllm_takes():
    def find_salt(**keys):
        return read_chat(**keys).body.get("cache_salt")

    key = "a@b/" * 100
    assert find_salt(prompt_cache_key=key) == find_salt(prompt_cache_key=key)
    salts = {
        find_salt(),
        find_salt(prompt_cache_key="other"),
        find_salt(prompt_cache_key=key),
        find_salt(prompt_cache_key=key, cache_salt="own"),
    }
    assert len(salts) == 4
    assert re.fullmatch(r"\w{64}", find_salt(prompt_cache_key=key))


def test_whole_floats_are_integers():
    assert repr(read_chat(n=2.0).body["n"]) == "2"
    [request] = read_verify_batch({"prompt_token_ids": [1.0, 2], "paths": [[3.0]], "seed": 4.0})
    assert repr([request.prompt_token_ids, request.paths, request.seed]) == "[[1, 2], [[3]], 4]"
