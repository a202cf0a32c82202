from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import make_contexts
from tests.support.hashes import HashScorer
from tests.support.replay import assert_replays
from tests.support.servers import wait_for
from tests.support.tokenizers import byte_level


def decide_on_both(app, contexts, **keys):
    """Serve's queue lengths can be seconds old, and may keep one request off an idle replica."""

    def try_once():
        app.loads()  # forgets earlier peaks
        response = app.decide(contexts, trace=True, **keys)
        return all(load["queued_tokens"] for load in app.loads()) and response

    return wait_for(try_once, seconds=60)


def test_a_request_is_sharded_over_both_replicas_and_keeps_its_order(app):
    contexts = make_contexts(40)
    response = decide_on_both(app, contexts)
    for context, result in zip(contexts, response["results"], strict=True):
        assert f'"{context}"' in byte_level().decode(result["trace"]["kind"]["prompt_token_ids"])
    assert_replays(response, HashScorer().next_logprobs)


def test_small_requests_return_to_the_replica_that_holds_their_prefix(app):
    instructions = [f"Rule {n}: be strict about everything that you read." for n in range(12)]
    first, second = [
        [app.decide([context], instructions=text)["usage"] for text in instructions]
        for context in ("first", "second")
    ]
    assert all(usage["cached_tokens"] <= 32 for usage in first)
    assert all(usage["cached_tokens"] >= usage["prompt_tokens"] - 32 for usage in second)


def test_a_tree_too_large_to_send_each_time_reaches_both_replicas(app):
    schema = {f"{n}{n}{n}": {"type": "boolean"} for n in range(200)}
    response = decide_on_both(app, make_contexts(8), schema=schema, layout="question")
    assert_replays(response, HashScorer().next_logprobs)


def test_greedy_rounds_cross_the_cluster(app):
    contexts = make_contexts(24)
    tree, greedy = (
        app.decide(contexts, mode=mode, prompt_version=1) for mode in ("tree", "greedy")
    )
    assert greedy["timings"]["rounds"] > 1
    for exact, walked in zip(tree["results"], greedy["results"], strict=True):
        for name, field in walked["fields"].items():
            expected = exact["fields"][name]["probabilities"][str(field["value"])]
            assert field["probability"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("context", "schema"),
    [
        ("HOLD" + "~" * 1700, {"urgent": {"type": "boolean"}}),
        ("HOLD", {f"{n}{n}{n}": {"type": "boolean"} for n in range(256)}),
    ],
    ids=["long context", "many fields"],
)
def test_small_requests_avoid_the_replica_that_holds_a_large_context(
    app, hash_model, context, schema
):
    def count_scored():
        """On the idle replica, and on the busy one."""
        return [num_scored for _, num_scored in sorted(app.ask_all("Target", "count_scored"))]

    with ThreadPoolExecutor() as pool, hash_model.holding():
        large = pool.submit(app.decide, [context], schema=schema, layout="question")
        wait_for(lambda: large.done() or any(load["running_sequences"] for load in app.loads()))
        idle, busy = count_scored()
        for n in range(10):
            app.decide(["small"], instructions=f"Prefers replica {n}.", prompt_version=1)
        assert count_scored() == [idle + 10, busy]
    assert large.result()["results"][0]["decision"]
