import asyncio
import threading
from collections import Counter

import numpy as np
import pytest

from decision import pipeline
from decision.prompt.tokenize import Prompt
from decision.scoring.executor import LocalExecutor
from tests.support.replay import assert_replays
from tests.support.schemas import AWKWARD
from tests.support.scorer import make_model
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest

URGENT = {"urgent": {"type": "boolean"}}
STARS = {"type": "integer", "minimum": 1, "maximum": 30}
LONG = "START " + "~" * 3000 + " FINISH"


def first_fields(response):
    return response["results"][0]["fields"]


async def test_results_keep_their_order_and_replay_from_their_traces(decide, scorer):
    contexts = [f"ticket {n}" for n in range(5)] + [" a ", "\0", "\na\n"]
    response = await decide(AWKWARD, contexts, trace=True)
    assert_replays(response, scorer.next_logprobs, tolerance=1e-6)
    for context, result in zip(contexts, response["results"], strict=True):
        assert context in byte_level().decode(result["trace"]["stars"]["prompt_token_ids"])
        assert result["decision"] == {name: f["value"] for name, f in result["fields"].items()}
        for field in result["fields"].values():
            assert field["probability"] == max(field["probabilities"].values())
    num_probes = len(AWKWARD["kind"]["choices"] + AWKWARD["язык"]["choices"])
    assert len(scorer.calls) == num_probes + len(contexts)
    assert list(first_fields(response)["mixed"]["probabilities"]) == [
        "1",
        "1.5",
        "10",
        "null",
        "true",
        "1,",
    ]


async def test_the_response_has_the_keys_of_the_contract(decide):
    response = await decide({"stars": STARS} | URGENT, ["a", "b c d"])
    [result, other] = response["results"]
    common = {"value", "probability", "probabilities", "scored_nodes", "tree", "label_mass"}
    assert response.keys() == {
        "object",
        "model",
        "created",
        "prompt_version",
        "scoring",
        "demonstrations",
        "results",
        "usage",
        "timings",
        "weights",
        "fingerprints",
        "warnings",
    }
    assert result.keys() == {"decision", "fields", "usage"}
    assert result["fields"]["urgent"].keys() == common
    assert result["fields"]["stars"].keys() == common | {"interval_p10_p90", "expected_value"}
    assert response["timings"].keys() == {
        "prefill_ms",
        "scoring_ms",
        "total_ms",
        "rounds",
        "per_decision_ms",
    }
    assert response["usage"].keys() == {
        "prompt_tokens",
        "cached_tokens",
        "context_tokens",
        "scored_rows",
    }
    for key in ("context_tokens", "scored_rows"):
        assert response["usage"][key] == result["usage"][key] + other["usage"][key]


async def test_the_prefix_is_counted_once(decide):
    one, three = [(await decide(URGENT, ["text"] * n))["usage"] for n in (1, 3)]
    assert three["prompt_tokens"] == one["prompt_tokens"] + 2 * one["context_tokens"]


async def test_greedy_takes_rounds_and_agrees_with_the_tree(decide):
    tree = first_fields(await decide(AWKWARD, mode="tree", prompt_version=1))
    response = await decide(AWKWARD, mode="greedy", prompt_version=1)
    for name, field in first_fields(response).items():
        assert field["tree"] is False
        assert "probabilities" not in field
        assert "interval_p10_p90" not in field
        assert field["label_mass"] == pytest.approx(tree[name]["label_mass"])
        assert pytest.approx(field["probability"]) in tree[name]["probabilities"].values()
    rounds = max(field["scored_nodes"] for field in first_fields(response).values())
    assert response["timings"]["rounds"] == rounds > 1


async def test_auto_goes_by_tree_max_unless_an_aggregate_needs_the_tree(decide):
    schema = {"wide": STARS, "mean": STARS | {"aggregate": "mean"}} | URGENT
    fields = first_fields(await decide(schema, tree_max=2))
    assert [field["tree"] for field in fields.values()] == [False, True, True]
    expectation = sum(int(key) * p for key, p in fields["mean"]["probabilities"].items())
    assert fields["mean"]["expected_value"] == pytest.approx(expectation)
    assert fields["mean"]["value"] == round(expectation)
    assert fields["mean"]["probability"] == fields["mean"]["probabilities"][str(round(expectation))]
    with pytest.raises(InvalidRequestError, match="field 'mean': aggregate mean needs mode tree"):
        await decide(schema, mode="greedy")


async def test_the_expected_value_of_a_nullable_number_presumes_that_it_is_not_null(decide):
    field = first_fields(await decide({"f": {"choices": [0, 10], "nullable": True}}))["f"]
    chances = field["probabilities"]
    assert field["expected_value"] == pytest.approx(10 * chances["10"] / (1 - chances["null"]))


async def test_whole_scoring_replays_and_is_never_greedy(decide, scorer):
    schema = AWKWARD | {"only": {"choices": ["one"]}}
    response = await decide(schema, scoring="whole", tree_max=0, trace=True)
    assert_replays(response, scorer.next_logprobs, tolerance=1e-6)
    by_forks = first_fields(await decide(schema))["kind"]
    assert first_fields(response)["kind"]["probabilities"] != by_forks["probabilities"]
    assert first_fields(response)["kind"]["scored_nodes"] == by_forks["scored_nodes"]
    with pytest.raises(InvalidRequestError, match="scoring whole needs mode tree"):
        await decide(schema, scoring="whole", mode="greedy")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reasoning_tokens": 2040}, "and reasoning_tokens take 2,"),
        ({"reasoning_tokens": 1500, "contexts": ["~" * 500]}, "leaves room for"),
        ({"reasoning_tokens": 1, "layout": "question"}, "needs the catalogue layout"),
    ],
)
async def test_reasoning_that_cannot_be_done_is_refused(decide, keys, message):
    with pytest.raises((InvalidRequestError, ValueError), match=message):
        await decide(URGENT, **keys)


@pytest.mark.parametrize("mode", ["tree", "greedy"])
async def test_a_field_of_one_value_needs_no_model(decide, scorer, mode):
    field = first_fields(await decide({"f": {"choices": ["only"]}}, mode=mode))["f"]
    assert (field["value"], field["probability"], field["label_mass"]) == ("only", 1, None)
    assert scorer.calls == []


async def test_top_probabilities_keeps_the_likeliest(decide):
    full = first_fields(await decide({"stars": STARS}))["stars"]
    top = first_fields(await decide({"stars": STARS}, top_probabilities=3))["stars"]
    likeliest = sorted(full["probabilities"].items(), key=lambda pair: -pair[1])[:3]
    assert list(top["probabilities"].items()) == likeliest
    assert top["interval_p10_p90"] == full["interval_p10_p90"]


async def test_without_cache_prompt_each_request_has_a_salt_of_its_own(decide, scorer):
    for cache_prompt in (True, False, False):
        await decide(URGENT, cache_prompt=cache_prompt)
    default, first, second = (salt for _, _, salt in scorer.calls)
    assert default is None
    assert None is not first != second is not None


async def test_a_cache_key_partitions_the_prefix_cache_and_the_lean(scorer):
    target, schema = LocalExecutor(make_model(), scorer), {"size": {"choices": ["S", "M", "L"]}}
    for key in ("a", "a", "b"):
        request = DecisionRequest(schema=schema, contexts=["x"], prompt_cache_key=key)
        await pipeline.decide(request, target)
    salts = Counter(salt for _, _, salt in scorer.calls)
    assert salts == {"a": 3 + 2, "b": 3 + 1}


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ("", "is empty"),
        (LONG, r"has 3,0\d\d tokens, but .* room for 1,\d+"),
        ("~" * 10**6, "has 1,000,000 bytes"),
    ],
    ids=["empty", "long", "hopeless"],
)
async def test_a_bad_context_fails_the_request_or_only_itself(decide, scorer, context, message):
    with pytest.raises(InvalidRequestError, match=rf"^contexts\[1\] {message}") as caught:
        await decide(URGENT, ["a", context, "b"])
    assert scorer.calls == []
    first, failed, last = (await decide(URGENT, ["a", context, "b"], on_error="item"))["results"]
    assert failed == caught.value.to_response().model_dump()
    assert [first, last] == (await decide(URGENT, ["a", "b"]))["results"]


async def test_the_room_that_an_error_names_is_exact(decide):
    with pytest.raises(InvalidRequestError) as caught:
        await decide(URGENT, ["~" * 3000])
    room = int(str(caught.value).split("room for ")[1].split(";")[0].replace(",", ""))
    assert (await decide(URGENT, ["~" * room]))["results"][0]["decision"]
    with pytest.raises(InvalidRequestError):
        await decide(URGENT, ["~" * (room + 1)])


@pytest.mark.parametrize(
    ("keep", "words"), [("head", ["START"]), ("tail", ["FINISH"]), ("ends", ["START", "FINISH"])]
)
async def test_truncation_keeps_the_part_asked_for_and_reports_the_rest(
    decide, scorer, keep, words
):
    response = await decide(URGENT, [LONG, "short"], truncate=keep)
    tokens, query, _ = scorer.calls[0]
    assert [word for word in ("START", "FINISH") if word in byte_level().decode(tokens)] == words
    assert len(tokens) + query.depth >= scorer.max_tokens - 2
    cut, whole = (result["usage"]["truncated_tokens"] for result in response["results"])
    assert cut == response["usage"]["truncated_tokens"] > 1000
    assert whole == 0


@pytest.mark.parametrize(
    ("limits", "options", "message"),
    [
        ({"max_scored_tokens": 500}, {}, r"would score [\d,]+ tokens; the limit is 500"),
        ({"max_returned_values": 500}, {}, "would return 620 values; the limit is 500"),
        ({"max_returned_values": 900}, {"trace": True}, "drop trace"),
    ],
)
async def test_limits_are_checked_before_any_model_work(decide, scorer, limits, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        await decide({"stars": STARS}, ["text"] * 20, limits=Limits(**limits), **options)
    assert scorer.calls == []


@pytest.mark.parametrize("score", [np.nan, -np.inf])
async def test_scores_that_are_not_finite_are_an_error(decide, scorer, score):
    scorer.next_logprobs = lambda _: np.full(512, score)
    with pytest.raises(DecisionError, match=r"contexts\[0\]: .* not finite"):
        await decide(URGENT)
    [result] = (await decide(URGENT, on_error="item"))["results"]
    assert result["error"]["code"] == 500


async def test_a_context_keeps_its_index_in_a_later_slice(decide):
    with pytest.raises(InvalidRequestError, match=r"^contexts\[900\] is empty"):
        await decide(URGENT, ["text"] * 900 + [""])


async def test_a_cancelled_request_stops_being_tokenised(decide, monkeypatch):
    sizes, has_begun, may_go_on = [], threading.Event(), threading.Event()
    encode = Prompt.encode_contexts

    def encode_slowly(prompt, texts, *arguments):
        sizes.append(len(texts))
        has_begun.set()
        may_go_on.wait()
        return encode(prompt, texts, *arguments)

    monkeypatch.setattr(Prompt, "encode_contexts", encode_slowly)
    task = asyncio.create_task(decide(URGENT, ["word " * 200] * 1000))
    await asyncio.to_thread(has_begun.wait)
    task.cancel()
    may_go_on.set()
    await asyncio.wait([task])
    await decide(URGENT, ["word " * 200] * 100)
    assert sum(sizes) < 200
