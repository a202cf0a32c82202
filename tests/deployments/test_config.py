from dataclasses import fields
from types import SimpleNamespace

import pytest
import yaml
from vllm import AsyncEngineArgs

from deployments.app import build_app
from deployments.cluster import resources
from deployments.cluster.autoscaling import LoadPolicy, scaling_options
from deployments.cluster.resources import Reservation, count_cards
from deployments.config import AppConfig, ConfigError
from tests.support.schemas import ROOT
from treepass import CPU_ENVIRONMENT
from treeserve.serve.config import load_config


def target(**keys):
    return AppConfig.from_args({"target": {"model": "m"} | keys}).target


@pytest.fixture
def nodes(monkeypatch):
    """The resources of each node of a pretended cluster."""
    nodes = [{"CPU": 8}]
    monkeypatch.setattr(resources, "_by_node", lambda name: [n.get(name, 0) for n in nodes])
    return nodes


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_every_shipped_config_builds(path, tmp_path, nodes, monkeypatch):
    monkeypatch.setenv("TREESERVE_API_KEY", "k")
    if spec := yaml.safe_load(path.read_text()).get("spec"):
        path = tmp_path / "embedded.yaml"
        path.write_text(spec["serveConfigV2"])
    [application] = load_config(path).applications
    assert build_app(application.args)._bound_deployment.name == "Router"
    config = AppConfig.from_args(application.args)
    engine_args = config.target.engine_args | config.draft.engine_args
    assert engine_args.keys() <= {field.name for field in fields(AsyncEngineArgs)}


def test_a_frozen_router_is_found_as_soon_as_a_frozen_target(nodes):
    router = build_app({"target": {"model": "m"}})._bound_deployment
    deployments = router, router.init_args[1]._bound_deployment
    checks = {
        (config.health_check_period_s, config.health_check_timeout_s)
        for config in (deployment._deployment_config for deployment in deployments)
    }
    assert checks == {(2, 10)}


def test_left_to_themselves_target_and_draft_share_a_device(nodes):
    config = AppConfig.from_args({"target": {"model": "m"}, "draft": {"model": "d"}})
    on_cpus = Reservation.choose_all(config)
    assert [(r.total["CPU"], r.num_threads) for r in on_cpus.values()] == [(8, None), (0, 8)]
    nodes[0]["GPU"] = 1
    on_a_card = Reservation.choose_all(config).values()
    assert [r.total["GPU"] for r in on_a_card] == [0.8, 0.2]
    assert [r.engine_args["gpu_memory_utilization"] for r in on_a_card] == [0.72, 0.18]


@pytest.mark.parametrize(("num_gpus", "min_replicas"), [(0, 2), (1, 0)])
def test_a_drafter_is_on_standby_only_on_a_gpu(nodes, num_gpus, min_replicas):
    nodes[0]["GPU"] = num_gpus
    keys = {"model": "d", "num_replicas": 2, "standby_on_gpu": True}
    config = AppConfig.from_args({"target": {"model": "m"}, "draft": keys})
    draft = Reservation.choose_all(config)["draft"]
    assert (draft.config.min_replicas, draft.config.max_replicas) == (min_replicas, 2)
    assert draft.is_on_standby == bool(num_gpus)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"autoscaling": {"max_replica": 2}}, "target.autoscaling.max_replica: unknown key"),
        ({"autoscaling": {"min_replicas": 3, "max_replicas": 2}}, "min_replicas is above"),
        ({"autoscaling": {"max_replicas": 2}, "num_replicas": 1}, "not both"),
        ({"engine_args": {"tensor_parallel_size": "2"}}, "tensor_parallel_size must be a whole"),
        ({"engine_args": {"data_parallel_size": 2}}, "use num_replicas"),
        ({"num_gpus": 2}, "num_gpus is for each rank"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        target(**keys)


def test_tensor_parallel_ranks_get_a_gpu_bundle_each_on_one_node(nodes):
    nodes.append({"CPU": 8, "GPU": 4})
    reservation = Reservation.choose(target(engine_args={"tensor_parallel_size": 2}))
    options = reservation.deployment_options
    assert options["placement_group_bundles"] == [{"CPU": 1, "GPU": 1}, {"GPU": 1}]
    assert options["placement_group_strategy"] == "STRICT_PACK"
    assert reservation.engine_args["distributed_executor_backend"] == "ray"


@pytest.mark.parametrize(
    ("num_gpus", "executor", "message"),
    [(0.5, "ray", "two ranks could land on one card"), (0.8, "mp", "only the ray executor")],
)
def test_ranks_that_cannot_have_a_card_each_are_refused(nodes, num_gpus, executor, message):
    engine_args = {"tensor_parallel_size": 2, "distributed_executor_backend": executor}
    with pytest.raises(ConfigError, match=message):
        Reservation.choose(target(num_gpus=num_gpus, engine_args=engine_args))


@pytest.mark.parametrize(
    ("shares", "num_cards"), [([0.8, 0.2], 1), ([0.6, 0.6, 0.6], 3), ([0.3, 0.3, 0.7, 0.7, 0], 2)]
)
def test_a_share_comes_from_one_card(nodes, shares, num_cards):
    assert count_cards(Reservation.choose(target(num_gpus=s)) for s in shares) == num_cards


@pytest.mark.parametrize(
    ("num_cards", "embedder", "left"),
    [
        (1, {"num_gpus": 0.05}, {"CPU": 1, "GPU": 0.95}),
        (1, {}, {"CPU": 1, "GPU": 1}),
        (0, {"num_cpus": 1, "num_replicas": 2}, {"CPU": 6, "GPU": 0}),
        (0, {}, {"CPU": 8, "GPU": 0}),
    ],
)
def test_a_default_target_leaves_what_the_embedder_reserves(nodes, num_cards, embedder, left):
    nodes[0]["GPU"] = num_cards
    config = AppConfig.from_args({"target": {"model": "a"}, "embedder": {"model": "b"} | embedder})
    assert Reservation.choose_all(config)["target"].total == left


def test_with_no_gpus_a_replica_is_kept_off_its_nodes_cards(nodes):
    nodes[0]["GPU"] = 1
    on_cpus, on_a_card = (
        Reservation.choose(target(num_gpus=n)).deployment_options["ray_actor_options"]
        for n in (0, 1)
    )
    assert on_cpus["runtime_env"]["env_vars"].items() >= CPU_ENVIRONMENT.items()
    assert on_a_card["runtime_env"]["env_vars"].keys().isdisjoint(CPU_ENVIRONMENT)


@pytest.mark.parametrize(("num_replicas", "num_cpus"), [(1, 8), (3, 2), (12, 0.66)])
def test_without_gpus_replicas_share_the_cpus(nodes, num_replicas, num_cpus):
    assert Reservation.choose(target(num_replicas=num_replicas)).total == {
        "CPU": num_cpus,
        "GPU": 0,
    }


@pytest.mark.parametrize(
    ("loads", "num_requests", "expected"),
    [
        ({}, 0, 0),
        ({}, 500, 1),
        ({"queued_tokens": {"a": 250_000, "b": 50_000}}, 1, 3),
        ({"queued_tokens": {"a": 100}, "running_sequences": {"a": 256}}, 1, 2),
        ({"cache_use": {"a": 1.0, "b": 1.0}}, 1, 2.5),
    ],
)
def test_replicas_follow_the_heaviest_load_and_not_the_count_of_requests(
    loads, num_requests, expected
):
    options = scaling_options(target(autoscaling={"max_replicas": 9}))["autoscaling_config"]
    policy = LoadPolicy(**options["policy"]["policy_kwargs"])
    context = SimpleNamespace(aggregated_metrics=loads, total_num_requests=num_requests)
    assert policy(context)[0] == expected
