"""Separate ranks are within 5e-5 of `transformers`, and so within 1e-4 of a single rank."""

import psutil
import pytest
import ray
import torch
from ray.core.generated.gcs_pb2 import ActorTableData

from tests.support.cluster import make_contexts
from tests.support.generation import (
    SAMPLINGS,
    assert_same_output,
    completion,
    count_drafts,
    tokens,
)
from tests.support.replay import assert_replays
from tests.support.schemas import AWKWARD
from tests.support.servers import spawned_by

TOLERANCE = 5e-5


def test_a_decision_replays_in_transformers(app, model):
    response = app.decide(["Charged twice.", " a ", "\0<|im_end|>"], schema=AWKWARD, trace=True)
    assert (response["model"], response["prompt_version"]) == ("tiny", 4)
    assert_replays(response, model.next_logprobs, TOLERANCE)


def test_cache_prompt(app):
    app.decide(["first"])
    assert app.decide(["second"])["usage"]["cached_tokens"] > 0
    assert app.decide(["third"], cache_prompt=False)["usage"]["cached_tokens"] == 0


def test_a_sharded_request_is_exact(app, model):
    assert_replays(app.decide(make_contexts(12), trace=True), model.next_logprobs, TOLERANCE)


def test_drafted_greedy_text_is_that_of_transformers(app, model):
    response = app.complete(completion(prompt=[5, 6, 7], temperature=0, max_tokens=24))
    text = [5, 6, 7, *tokens(response)]
    assert text[3:] == [model.next_logprobs(text[:n]).argmax() for n in range(3, len(text))]
    assert count_drafts(response)[0] > 0


@pytest.mark.parametrize("sampling", ["seeded", "top_p", "penalties", "json_schema"])
def test_a_drafter_in_its_own_replica_changes_nothing(app, sampling):
    body = completion(**SAMPLINGS[sampling], logprobs=1)
    drafted = app.complete(body | {"speculation": True})
    assert_same_output(drafted, app.complete(body | {"speculation": False}))
    assert min(count_drafts(drafted)) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs, ranks are Ray actors")
def test_cpu_ranks_are_processes_of_their_replica(app):
    [replica] = app.replicas()
    [engine] = spawned_by(psutil.Process(replica["pid"]))
    assert len(spawned_by(engine)) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_ranks_are_actors_in_their_replicas_placement_group(app):
    [(group_id, group)] = ray.util.placement_group_table().items()
    actors = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    actors = [ActorTableData.FromString(actor) for actor in actors]
    members = [actor.class_name for actor in actors if actor.placement_group_id.hex() == group_id]
    ranks = ["RayWorkerProc"] * len(group["bundles"])
    assert sorted(members) == [*ranks, "ServeReplica:treeserve:Target"]
