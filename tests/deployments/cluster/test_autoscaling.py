"""A cluster whose nodes Ray's autoscaler starts as processes of this machine."""

import json
import tempfile
from contextlib import suppress

import psutil
import pytest
import ray
from ray import serve

from tests.support.cluster import HASH_APP, App, hash_args, leave_cluster, make_contexts, repeating
from tests.support.hashes import HashScorer
from tests.support.replay import assert_replays
from tests.support.servers import free_port, home_without_cloud_probes, started, wait_for

STORE_BYTES = 100 * 2**20


def autoscaler_config(address):
    worker = {"CPU": 1, "object_store_memory": STORE_BYTES}
    head = {"CPU": 1, "GPU": 1}  # the card need not exist
    lists = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    return {f"{name}_commands": [] for name in lists.split()} | {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 10,
        "provider": {
            "type": "fake_multinode",
            "gcs_address": address,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": head, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


@pytest.fixture(scope="module")
def empty_app(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("autoscaling")
    # Ray's own AutoscalingCluster begins and ends by stopping every Ray process on the machine.
    port, http_port = free_port(), free_port()
    (tmp_path / "cluster.json").write_text(json.dumps(autoscaler_config(f"127.0.0.1:{port}")))
    options = f"--port={port} --num-cpus=1 --num-gpus=1 --object-store-memory={STORE_BYTES}"
    command = f"ray start --head --block --autoscaling-config=cluster.json {options}"
    command += f" --include-dashboard=false --ray-client-server-port={free_port()}"
    with tempfile.TemporaryDirectory() as short_path:  # socket paths have a length limit
        env = home_without_cloud_probes(tmp_path) | {
            "RAY_FAKE_CLUSTER": "1",
            "CUDA_VISIBLE_DEVICES": "0",
            "RAY_TMPDIR": short_path,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "0",
        }
        with started(command.split(), tmp_path, "Ray runtime started", env) as head:
            try:
                ray.init(f"127.0.0.1:{port}")
                # The added nodes' proxies would share its port, and drop requests as they leave.
                serve.start("HeadOnly", {"host": "127.0.0.1", "port": http_port})
                yield App("treeserve", http_port, HASH_APP)
            finally:
                leave_cluster()
                # The added nodes would outlive their head.
                for process in psutil.Process(head.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def count_nodes():
    return sum(node["Alive"] for node in ray.nodes())


@pytest.fixture(scope="module")
def app(empty_app, hash_model):
    quick = {"max_replicas": 2, "upscale_delay_s": 1, "look_back_period_s": 2}
    sleepy = quick | {"min_replicas": 0, "downscale_delay_s": 3, "target_running_sequences": 5}
    decisions = {"target_queued_tokens": 5000}
    empty_app.deploy(
        {
            "target": hash_args(
                hash_model, name="tiny", num_cpus=1, autoscaling=sleepy | decisions
            ),
            "draft": hash_args(hash_model, autoscaling=sleepy),
            "router": {"autoscaling": quick | {"target_cpu_use": 0.02}},
        }
    )
    return empty_app


def count_replicas(app, state="RUNNING"):
    return [len(app.replicas(name, state)) for name in ("Target", "Draft")]


def assert_asleep(app):
    for _ in range(20):
        assert app.http.get("/health").json() == {"status": "ok", "model": "asleep"}
        assert app.http.get("/v1/models").is_success
    assert count_replicas(app, None) == [0, 0]


def test_replicas_go_from_zero_to_two_on_a_new_node_and_back(app):
    assert_asleep(app)
    assert app.post(["impatient"], timeout_ms=100).status_code == 504
    single = app.decide(make_contexts(6), trace=True)
    assert_replays(single, HashScorer().next_logprobs)
    assert (len(app.replicas()), count_nodes()) == (1, 1)

    # One request at a time: what scales the model is their size.
    with app.under_load(num_clients=1, num_contexts=400):
        wait_for(lambda: len(app.replicas()) == 2 and len(app.replicas("Router")) == 2)
        wait_for(lambda: all(load["queued_tokens"] for load in app.loads()))
    assert count_nodes() == 2

    wait_for(lambda: app.replicas(state=None) == [])
    assert_asleep(app)


def test_chat_alone_scales_target_and_drafter_up_and_down_and_streams_finish(app, hash_model):
    texts = set()

    def chat(_):
        choices = [chunk.choices[0] for chunk in app.chat()]
        assert choices[-1].finish_reason == "length"
        texts.add("".join(choice.delta.content for choice in choices))

    def chat_at_length(_):
        texts.add("".join(chunk.choices[0].delta.content for chunk in app.chat("HOLD")))

    with repeating(chat_at_length, 14), hash_model.holding():
        wait_for(lambda: count_replicas(app) == [2, 2])
    with repeating(chat, 4):
        wait_for(lambda: count_replicas(app, None) == [1, 1])
    assert len(texts) == 1
    wait_for(lambda: count_replicas(app, None) == [0, 0])
    assert_asleep(app)


def test_a_drafter_on_standby_serves_only_the_requests_that_ask_for_it(app, hash_model):
    def is_drafted(**keys):
        return any(chunk.was_drafted for chunk in app.chat(**keys))

    draft = hash_args(hash_model, num_gpus=1, standby_on_gpu=True)
    app.deploy({"target": hash_args(hash_model, name="tiny"), "draft": draft})
    assert not is_drafted(length=150)
    assert count_replicas(app, None) == [1, 0]
    wait_for(lambda: is_drafted(speculation=True))
    assert not is_drafted()
