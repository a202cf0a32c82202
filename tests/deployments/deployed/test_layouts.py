"""Each layout is within 5e-5 of `transformers`, and so within 1e-4 of any other."""

import psutil
import pytest
import ray
import torch
from fastapi import FastAPI
from ray import serve
from ray.core.generated.gcs_pb2 import ActorTableData

from deployments.app import build_component
from tests.support.cluster import SCHEMA, App, make_contexts, model_args, target_args
from tests.support.generation import SAMPLINGS, TREE, assert_same_output, completion, count_drafts
from tests.support.replay import assert_replays
from tests.support.servers import spawned_by
from tests.support.tokenizers import byte_level

TOLERANCE = 5e-5


def test_a_request_is_sharded_over_both_replicas_and_keeps_its_order(app, model):
    contexts = make_contexts(24)
    app.loads()  # forgets earlier peaks
    response = app.decide(contexts, trace=True)
    assert [load["queued_tokens"] > 0 for load in app.loads()] == [True, True]
    for context, result in zip(contexts, response["results"], strict=True):
        assert f'"{context}"' in byte_level().decode(result["trace"]["kind"]["prompt_token_ids"])
    assert_replays(response, model.next_logprobs, TOLERANCE)


def test_small_requests_return_to_the_replica_that_holds_their_prefix(app):
    instructions = [f"Rule {n}: be strict about everything that you read." for n in range(12)]
    first, second = [
        [app.decide([context], instructions=text)["usage"] for text in instructions]
        for context in ("first", "second")
    ]
    assert all(usage["cached_tokens"] <= 32 for usage in first)
    assert all(usage["cached_tokens"] >= usage["prompt_tokens"] - 32 for usage in second)


def test_greedy_rounds_cross_the_cluster(app):
    contexts = make_contexts(24)
    tree, greedy = (app.decide(contexts, mode=mode) for mode in ("tree", "greedy"))
    assert greedy["timings"]["rounds"] > 1
    for exact, walked in zip(tree["results"], greedy["results"], strict=True):
        for name, field in walked["fields"].items():
            expected = exact["fields"][name]["probabilities"][str(field["value"])]
            assert field["probability"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def host(cluster, model, tiny_drafter):
    """Someone else's application, with routes of its own, around ours with separate ranks."""
    api = FastAPI()

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    @serve.ingress(api)
    class Host:
        def __init__(self, treeserve):
            self.treeserve = treeserve

        @api.post("/v1/decision")
        async def relay(self, request: dict):
            return (await self.treeserve.decide.remote(request)).model_dump()

        @api.post("/v1/completions")
        async def complete(self, request: dict):
            return await self.treeserve.complete.remote(request)

    # Two ranks cannot share a card, so a single GPU runs one, as a Ray actor all the same.
    is_one_card = torch.cuda.device_count() == 1
    ranks = {"distributed_executor_backend": "ray"} if is_one_card else {"tensor_parallel_size": 2}
    target = target_args(model, **ranks) | (
        {"num_gpus": 0.6} if torch.cuda.device_count() > 1 else {}
    )
    args = {"target": target, "draft": model_args(tiny_drafter), "speculation": TREE.model_dump()}
    serve.run(Host.bind(build_component(args)), name="host", route_prefix="/host")
    yield App("host", cluster.port)
    serve.delete("host")


def test_separate_ranks_inside_another_application_are_exact(host, model):
    request = {"schema": SCHEMA, "contexts": make_contexts(12), "trace": True}
    response = host.http.post("/host/v1/decision", json=request).json()
    assert_replays(response, model.next_logprobs, TOLERANCE)


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_separate_ranks_verify_chains_and_trees_as_one_rank_decodes(host, app, sampling):
    body = completion(**sampling)
    drafted = host.http.post("/host/v1/completions", json=body).json()
    assert_same_output(drafted, app.complete(body | {"speculation": False}))
    assert min(count_drafts(drafted)) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs, ranks are Ray actors")
def test_cpu_ranks_are_processes_of_their_replica(host):
    [replica] = host.replicas()
    [engine] = spawned_by(psutil.Process(replica["pid"]))
    assert len(spawned_by(engine)) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_ranks_are_actors_in_their_replicas_placement_group(host):
    [(group_id, group)] = ray.util.placement_group_table().items()
    actors = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    actors = [ActorTableData.FromString(actor) for actor in actors]
    members = [actor.class_name for actor in actors if actor.placement_group_id.hex() == group_id]
    ranks = ["RayWorkerProc"] * len(group["bundles"])
    assert sorted(members) == [*ranks, "ServeReplica:host:Target"]
