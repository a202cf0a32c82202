import time

from tests.support.cluster import SCHEMA, make_contexts
from tests.support.replay import assert_replays
from tests.support.servers import wait_for

CONTEXTS = make_contexts(3, seed=2, max_words=5)


def test_a_thought_is_drafted_and_the_fields_after_it_are_exact(app, cluster, model):
    def count_accepted():
        return sum(cluster.read_metric("accepted_tokens_total"))

    # Metrics are exported late, so those of earlier tests must settle first.
    time.sleep(3)
    before = count_accepted()
    response = app.decide(CONTEXTS, schema=SCHEMA, reasoning_tokens=24, trace=True)
    assert_replays(response, model.next_logprobs)
    counts = [result["usage"]["reasoning_tokens"] for result in response["results"]]
    assert 0 < sum(counts) == response["usage"]["reasoning_tokens"] <= 24 * len(CONTEXTS)
    wait_for(lambda: count_accepted() > before)


def test_in_a_cascade_only_the_target_reasons(app):
    for floor, has_reasoned in [(0.0, False), (1.0, True)]:
        results = app.decide(CONTEXTS, reasoning_tokens=4, cascade=floor)["results"]
        assert all(("reasoning" in result) == has_reasoned for result in results)
