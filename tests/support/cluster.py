"""The application on a real Ray cluster, and load to put on it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest
import torch
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from tests.support.servers import SMALL_ENGINE, wait_for

API_KEY = "a test's key"
SCHEMA = {
    "kind": {"type": "enum", "choices": ["time", "timer", "billing"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 12},
}


def target_args(model, **engine_args):
    """Small enough to share a card, with a budget that cuts a few contexts into several shards."""
    target = {"model": model.path, "name": "tiny", "num_cpus": 1, "budget_tokens": 1024}
    if torch.cuda.is_available():
        target["num_gpus"] = 0.25
        engine_args["gpu_memory_utilization"] = 0.05
    return target | {"engine_args": SMALL_ENGINE | engine_args}


def make_contexts(count, seed=0, max_words=40):
    rng = random.Random(seed)
    words = ["card", "charged", "twice", "low", "urgent", "你好"]
    return [
        f"{n} " + " ".join(rng.choices(words, k=rng.randint(1, max_words))) for n in range(count)
    ]


def probabilities(response):
    """Of a response's JSON, flat and in order."""
    fields = [field for result in response["results"] for field in result["fields"].values()]
    return [value for field in fields for value in field["probabilities"].values()]


@dataclass
class App:
    name: str
    port: int

    def __post_init__(self):
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}",
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=600,
        )

    def deploy(self, args):
        """As `serve deploy` does. Returns once the update is complete."""
        self.args, previous = args, {replica["replica_id"] for replica in self.replicas("Router")}
        application = {
            "name": self.name,
            "import_path": "deployments.app:build_app",
            "args": args,
            "runtime_env": {"env_vars": {"TREESERVE_API_KEY": API_KEY}},
        }
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
        wait_for(lambda: {replica["replica_id"] for replica in self.replicas("Router")} - previous)
        self.wait_until_running()

    def wait_until_running(self):
        def is_running():
            application = serve.status().applications[self.name]
            assert application.status != "DEPLOY_FAILED", application
            return application.status == "RUNNING"

        wait_for(is_running)

    def replicas(self, deployment="Target", state="RUNNING"):
        application = _get_global_client().get_serve_details()["applications"].get(self.name, {})
        replicas = application.get("deployments", {}).get(deployment, {}).get("replicas", [])
        return [replica for replica in replicas if state in (None, replica["state"])]

    def loads(self):
        handle = serve.get_deployment_handle("Target", self.name)
        return handle.broadcast("record_autoscaling_stats").results()

    def post(self, contexts, **keys):
        return self.http.post("/v1/decision", json={"schema": SCHEMA, "contexts": contexts} | keys)

    def decide(self, contexts, **keys):
        response = self.post(contexts, **keys)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def under_load(self, num_clients=4, num_contexts=48):
        """Clients repeat a request each. Every answer must be whole, in order and as at first."""
        stop = threading.Event()
        batches = [make_contexts(num_contexts, seed) for seed in range(num_clients)]
        expected = [probabilities(self.decide(batch)) for batch in batches]

        def repeat(batch, first_answer):
            while True:
                assert probabilities(self.decide(batch)) == pytest.approx(first_answer, abs=1e-4)
                if stop.is_set():
                    return

        with ThreadPoolExecutor(num_clients) as pool:
            clients = pool.map(repeat, batches, expected)
            try:
                yield
            finally:
                stop.set()
            assert len(list(clients)) == num_clients
