import json
import re

import pytest

from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import DecisionRequest

GOOD = {"contexts": ["text"], "schema": {"urgent": {"type": "boolean"}}}


def body(**keys):
    return json.dumps(GOOD | keys).encode()


def nested(depth):
    return json.loads('{"a":' * (depth - 1) + "{}" + "}" * (depth - 1))


def test_half_an_emoji_is_mended():
    request = DecisionRequest.from_body(body(contexts=["cut \ud83d", "🙂"], instructions="\ude00"))
    assert (request.contexts, request.instructions) == (["cut \ufffd", "🙂"], "\ufffd")


def test_an_optional_key_that_is_null_is_unset():
    keys = {field.alias or name for name, field in DecisionRequest.model_fields.items()}
    nulls = dict.fromkeys(keys - GOOD.keys())
    assert DecisionRequest.from_body(body(**nulls)) == DecisionRequest.from_body(body())


@pytest.mark.parametrize("key", ["schema", "contexts"])
def test_a_required_key_that_is_null_is_named(key):
    with pytest.raises(InvalidRequestError, match=f"^{key}: Input should be a valid"):
        DecisionRequest.from_body(body(**{key: None}))


def test_nesting_up_to_the_limit_is_read():
    assert DecisionRequest.from_body(body(schema=nested(31))).schema_ == nested(31)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"contexts": ["\xff"]}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"{}", "schema: Field required; contexts: Field required"),
        (b'{"schema": {"a": {}, "a": {}}}', "the key 'a' appears twice"),
        (b"[" * 100_000, "nested more than 32 levels"),
        (body(schema=nested(32)), "schema: nested more than 32 levels"),
        (body(contexts=[]), "contexts: List should have at least 1 item"),
        (body(contexts="text"), "contexts: Input should be a valid list"),
        (body(contexts=["a", 2]), "contexts[1]: must be a string, an object, or a list"),
        (body(contexts=["a"] * 4097), "at most 4096 items"),
        (body(mode="beam"), "mode: Input should be 'auto', 'tree' or 'greedy'"),
        (body(timeout_ms=0), "timeout_ms: Input should be greater than 0"),
        (body(tarce=True), "tarce: unknown key"),
        (body(schema_={}), "schema_: unknown key"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(data, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        DecisionRequest.from_body(data)


@pytest.mark.parametrize(
    "keys", [{"\ud83d": 1}, {"mode": "\ud83d"}, {"schema": {"\ud83d": []}, "x": 1}]
)
def test_half_an_emoji_elsewhere_gives_an_error_that_can_be_sent(keys):
    with pytest.raises(InvalidRequestError) as caught:
        DecisionRequest.from_body(body(**keys))
    assert json.loads(caught.value.to_response().model_dump_json())["error"]["code"] == 400
