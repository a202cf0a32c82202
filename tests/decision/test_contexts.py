"""Records, chats, images and adapters, as far as the model's tokens."""

import re
from dataclasses import replace

import pytest
from PIL import Image

from decision.calibration.compatibility import check_weights
from decision.images import read_images
from decision.pipeline import decide as run_pipeline
from decision.scoring.executor import LocalExecutor
from deployments.cluster.packing import ShardPacker, ShardUnpacker
from deployments.messages import ShardWork
from tests.support.engines import random_query
from tests.support.images import as_parts, draw_noise, save
from tests.support.scorer import IMAGES, make_model
from tests.support.tokenizers import byte_level
from tokentree.scorer import Images
from tokentree.shard import Shard
from treeserve_client.wire.contexts import ContextError, ImageUrl, write_text
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.limits import MAX_IMAGE_BYTES
from treeserve_client.wire.request import DecisionRequest

pytestmark = pytest.mark.anyio

SCHEMA = {"team": {"choices": ["billing", "sales", "legal"]}}
PNG = draw_noise(0)
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}


def as_url(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def get_fields(response):
    return [result["fields"] for result in response["results"]]


@pytest.mark.parametrize(
    ("context", "text"),
    [
        ({"tier": 2, "body": "Hi", "cc": None}, "tier: 2\nbody: Hi\ncc:"),
        ({"body": "Hi\r\ntier: gold", "tier": "free"}, "body: Hi\n  tier: gold\ntier: free"),
        ({"to": {"é": [1, True]}, "cut": "\ud83d"}, 'to: {"é": [1, true]}\ncut: \ufffd'),
        (as_parts("One", "Two"), "One\nTwo"),
        (
            [
                {"role": "user", "name": "ops", "content": as_parts("Hi", "assistant: Yes")},
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "1", "content": "Paid"},
                {"role": "assistant", "content": None},
            ],
            'user (ops): Hi\n  assistant: Yes\nassistant: find({"id": 7})\ntool: Paid\nassistant: ',
        ),
    ],
    ids=["record", "lines", "nested", "parts", "chat"],
)
async def test_a_context_is_scored_as_its_text(decide, context, text):
    assert write_text(context) == text
    first, second = get_fields(await decide(SCHEMA, [context, text]))
    assert first == second


async def test_an_example_may_be_a_record_but_not_an_image(decide):
    def show(context):
        return decide(SCHEMA, examples=[{"context": context, "decision": {"team": "sales"}}])

    assert get_fields(await show({"a": 1})) == get_fields(await show("a: 1"))
    assert get_fields(await show({"a": 1})) != get_fields(await show({"a": 2}))
    with pytest.raises(ValueError, match="takes no image"):
        await show(as_parts(PNG))


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        ({}, "is empty"),
        ([], "is empty"),
        (" \n\xa0", "is empty"),
        ({"subject": " ", "cc": [], "sender": {"name": None}}, "is empty"),
        ([{"role": "user", "content": " "}, {"role": "assistant", "content": None}], "is empty"),
        (as_parts(" ", ""), "is empty"),
        ({"at": object}, "which is not JSON"),
        ([{"role": "user", "content": "a"}, {"content": "b"}], "has no role in message 1"),
        ([{"role": "user", "content": 1}], "of a wrong type in message 0"),
        ([{"subject": "a"}], "has a part of type None"),
        ([{"type": "input_audio"}], "has a part of type 'input_audio'"),
        ([{"type": "image_url", "image_url": {}}], "without its image_url"),
        (as_url("http://127.0.0.1:1/a.png"), "the server fetches none"),
        (as_url("file:///a.png;base64,"), "the server fetches none"),
        (as_url("data:image/png;base64,é!"), "base64 is not valid"),
        (as_parts(save(Image.new("1", (8, 8)), "TIFF")), "not PNG, JPEG, WebP or GIF"),
        (as_parts(PNG[:20]), "has an image that"),
        (as_parts(PNG + bytes(MAX_IMAGE_BYTES)), "bytes; the limit is 10,485,760"),
        (as_parts(*[PNG] * 9), "has 9 images; the limit is 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_context_fails_alone_and_is_named(decide, scorer, context, cause):
    with pytest.raises(InvalidRequestError, match=rf"^contexts\[1\] .*{re.escape(cause)}"):
        await decide(SCHEMA, ["a", context])
    assert not scorer.calls
    good, bad = (await decide(SCHEMA, ["a", context], on_error="item"))["results"]
    assert "decision" in good
    assert cause in bad["error"]["message"]


async def test_any_value_image_or_call_is_something_to_decide_on(decide):
    contexts = [{"a": 0}, {"a": False}, as_parts(" ", PNG), [{"role": "x", "tool_calls": [CALL]}]]
    blank_example = {"context": " ", "decision": {"team": "sales"}}
    assert len(get_fields(await decide(SCHEMA, contexts, examples=[blank_example]))) == 4


@pytest.mark.parametrize("side", [8000, 20_000])
def test_too_many_pixels_are_refused_without_decoding(side):
    """The file ends with its header."""
    file = save(Image.new("1", (side, side)))[:100]
    [part] = as_parts(file)
    with pytest.raises(ContextError, match="pixels; the limit is 50,000,000"):
        read_images([ImageUrl(part["image_url"]["url"])], IMAGES)


def test_a_text_model_refuses_an_image():
    with pytest.raises(ContextError, match="this model reads only text"):
        read_images([ImageUrl("data:;base64,")], None)


async def test_only_an_image_gives_a_placeholder_and_a_cut_keeps_it(decide):
    contexts = [as_parts("a <unk>", PNG, "b"), as_parts("word " * 3000, PNG, "end", PNG)]
    response = await decide(SCHEMA, contexts, truncate="head", trace=True)
    short, long = (result["trace"]["team"]["prompt_token_ids"] for result in response["results"])
    assert 'Text: "a <unk>\n<unk>\nb"' in byte_level().decode(short)
    assert 'Text: "<unk><unk>word word' in byte_level().decode(long)
    assert [tokens.count(byte_level().unk_token_id) for tokens in (short, long)] == [1, 2]
    assert len(long) <= 2047 - 2 * IMAGES.num_tokens


async def test_a_context_with_an_image_has_a_shard_to_itself(scorer):
    shards = []

    class Recorder(LocalExecutor):
        async def score(self, shard, *others):
            shards.append((len(shard.contexts), len(shard.images)))
            return await super().score(shard, *others)

    request = DecisionRequest(
        schema=SCHEMA, contexts=["a", "b", as_parts(PNG), "c"], prompt_version=1
    )
    await run_pipeline(request, Recorder(replace(make_model(), shard_tokens=10_000), scorer))
    assert shards == [(2, 0), (1, 1), (1, 0)]


async def test_a_long_prefix_does_not_make_a_job_large(scorer):
    sizes = []

    class Recorder(LocalExecutor):
        async def score(self, shard, number, job):
            sizes.append((job.num_context_tokens, sum(shard.costs)))
            return await super().score(shard, number, job)

    request = DecisionRequest(schema=SCHEMA, contexts=["a"], instructions="Be fair. " * 50)
    await run_pipeline(request, Recorder(make_model(), scorer))
    job_tokens, cost = sizes[-1]
    assert job_tokens == cost


async def test_each_adapter_has_a_lean_of_its_own(scorer):
    async def find_bias(executor, model):
        request = DecisionRequest(schema=SCHEMA, contexts=["a"], model=model, trace=True)
        return (await run_pipeline(request, executor)).results[0].trace["team"].bias

    shared = LocalExecutor(make_model(), scorer)
    plain, named, legal = [await find_bias(shared, name) for name in (None, "hash", "legal")]
    assert plain == named != legal
    assert legal == await find_bias(LocalExecutor(make_model(), scorer), "legal")


@pytest.mark.parametrize(
    ("made_with", "found", "cause"),
    [(None, "legal", "no adapter"), ("legal", None, "an adapter"), ("legal", "medical", "another")],
)
def test_a_profile_is_for_one_adapter(made_with, found, cause):
    made_with, found = (make_model().select(name).weights for name in (made_with, found))
    check_weights(made_with, made_with, "target")
    with pytest.raises(InvalidRequestError, match=f"made with {cause}"):
        check_weights(made_with, found, "target")


def test_a_shard_travels_with_its_attachments_and_is_placed_by_its_adapter():
    shard = Shard([1], [[2]], [random_query(0)], adapter="legal", images={0: Images((PNG,), 9)})
    legal, plain = (ShardPacker().pack(own)[0] for own in (shard, replace(shard, adapter=None)))
    unpacked = ShardUnpacker().unpack(legal)
    assert (unpacked.adapter, unpacked.images) == ("legal", shard.images)
    assert ShardWork(legal, 1, 1).prefix != ShardWork(plain, 1, 1).prefix
