"""One Ray cluster for this folder's tests, with two replicas of a tiny model and a drafter."""

import os
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve

from tests.support.cluster import App, model_args, target_args
from tests.support.generation import TREE
from tests.support.servers import free_port
from treeserve.cluster import start_local_ray


@dataclass
class Cluster:
    port: int
    metrics_port: int
    logs: Path

    def read_metric(self, name, **labels):
        """One value for each replica that reports it."""
        url = f"http://127.0.0.1:{self.metrics_port}/metrics"
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        text = httpx.get(url, headers=token, timeout=60).raise_for_status().text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        wanted = f"ray_treeserve_{name}"
        return [s.value for s in samples if s.name == wanted and labels.items() <= s.labels.items()]

    def read_logs(self):
        files = [path for path in self.logs.rglob("*") if path.is_file()]
        return "".join(path.read_text(errors="replace") for path in files)


@pytest.fixture(scope="package")
def cluster():
    port, metrics_port = free_port(), free_port()
    logs = start_local_ray(
        num_cpus=8,
        _metrics_export_port=metrics_port,
        _system_config={"metrics_report_interval_ms": 1000},
    )
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield Cluster(port, metrics_port, logs)
    serve.shutdown()
    ray.shutdown()


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="package")
def deployed_app(cluster, model, tiny_drafter):
    app = App("treeserve", cluster.port)
    app.deploy(
        {
            "target": target_args(model) | {"num_replicas": 2},
            "draft": model_args(tiny_drafter),
            "speculation": TREE.model_dump(),
            "router": {"max_queued_tokens": 1_000_000},
            "cors_origins": ["https://app.example"],
        }
    )
    return app


@pytest.fixture
def app(deployed_app):
    """With the replicas that an earlier test killed replaced."""
    deployed_app.wait_until_running()
    return deployed_app
