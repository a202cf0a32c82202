"""What the routes make of a body, before any model sees it."""

import gzip
import json

import httpx
import pytest
from backports import zstd

from deployments.formats.openai_decisions import OpenAIDecisionRequest
from deployments.formats.systemone import SystemOneRequest
from deployments.router.parsing import read_generation, read_verify_batch
from tests.support.caps import run_capped
from tests.support.hash_server import serving_hashes
from treeserve_client.wire.embeddings import EmbeddingRequest
from treeserve_client.wire.errors import InvalidRequestError, explain
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.request import DecisionRequest

DECISION = {"contexts": ["text"], "schema": {"urgent": {"type": "boolean"}}}
BODY = json.dumps(DECISION).encode()
CODECS = pytest.mark.parametrize(("name", "codec"), [("gzip", gzip), ("ZSTD", zstd)])
MANY = 500_000


@pytest.fixture(scope="module")
def post():
    with serving_hashes() as url, httpx.Client(base_url=url, timeout=60) as http:
        yield lambda body, encoding: http.post(
            "/v1/decision", content=body, headers={"Content-Encoding": encoding}
        )


@CODECS
def test_a_compressed_body_is_read_in_all_its_frames(post, name, codec):
    expected = post(BODY, "identity").json()["results"]
    for body in (codec.compress(BODY), codec.compress(BODY[:9]) + codec.compress(BODY[9:])):
        assert post(body, name).json()["results"] == expected


@CODECS
def test_a_bad_compressed_body_is_refused_with_its_cause(post, name, codec):
    for body, status, cause in [
        (codec.compress(b" " * 2**23) * 3, 413, "over the limit"),
        (codec.compress(b"") * 100_000, 400, "more than 512 frames"),
        (codec.compress(BODY)[:-3], 400, "it is cut short"),
        (BODY, 400, f"not valid {name.lower()}"),
    ]:
        response = post(body, name)
        assert (response.status_code, cause in response.text) == (status, True)


def test_another_encoding_is_named(post):
    assert "Content-Encoding is 'br'" in post(BODY, "br").json()["error"]["message"]
    assert post(BODY, "utf-8").is_success


@pytest.mark.parametrize("tokens", [[1, 2], [[1, 2]]])
def test_token_ids_cannot_be_embedded(tokens):
    with pytest.raises(InvalidRequestError, match="input: must be text, as token ids"):
        EmbeddingRequest.from_data({"input": tokens})


def test_the_other_formats_take_null_for_unset():
    nulls = {"encoding_format": None, "dimensions": None}
    assert EmbeddingRequest.from_data({"input": "a"} | nulls).encoding_format == "float"
    item = {"type": None, "role": "user", "content": "a", "name": None}
    question = {"type": "predicate", "instructions": None, "name": None}
    request = OpenAIDecisionRequest.model_validate({"input": [item], "questions": [question]})
    assert (request.input[0].type, request.input[0].name) == ("message", "")


def read_chat(data):
    return read_generation(data, ["tiny"], is_chat=True, stream=False)


@pytest.fixture(scope="module")
def keys():
    return dict.fromkeys(map(str, range(MANY)), 0)


@pytest.mark.parametrize(
    ("read", "write", "cause"),
    [
        (DecisionRequest.from_data, lambda keys: keys, "500,000 keys; the limit is 256"),
        (DecisionRequest.from_data, lambda keys: DECISION | {"examples": [keys]}, "examples[0]"),
        (DecisionRequest.from_data, lambda keys: DECISION | {"calibration": keys}, "500,000 keys"),
        (EmbeddingRequest.from_data, lambda keys: keys, "500,000 keys"),
        (read_verify_batch, lambda keys: keys, "500,000 keys"),
        (read_chat, lambda keys: keys, "500,000 keys"),
        (read_chat, lambda _: {"messages": [{"role": "", "content": [0] * MANY}]}, "values"),
        (OpenAIDecisionRequest.model_validate, lambda _: {"input": [0] * MANY}, "input[0]"),
        (OpenAIDecisionRequest.model_validate, lambda _: {"input": [{}] * MANY}, "at most 65536"),
        (SystemOneRequest.model_validate, lambda keys: {"questions": keys}, "questions.0"),
    ],
    ids=range(10),
)
def test_half_a_million_mistakes_take_little_memory(keys, read, write, cause):
    def find_message():
        try:
            read(data)
        except InvalidRequestError as error:
            return error.message
        except ValueError as error:
            return explain(error)

    data = write(keys)
    assert cause in run_capped(find_message, megabytes=100)


@pytest.mark.parametrize(
    ("start", "item", "cause"),
    [
        (b"[", b"[[]],", "more than 500,000 objects and lists"),
        (b'["\\\\",', b"{},", "more than 500,000 objects and lists"),
        (b'"', b'[\\"', "Unterminated string"),
    ],
)
def test_millions_of_brackets_are_refused_before_they_are_parsed(start, item, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        run_capped(parse_json, start + item * 3_000_000, megabytes=100)


def test_a_texts_brackets_are_not_counted():
    texts = ['{"a": [' * MANY]
    assert parse_json(json.dumps(texts).encode()) == texts
