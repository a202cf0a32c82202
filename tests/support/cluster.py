"""The application on a real Ray cluster, and load to put on it."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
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
IDLE = {"queued_tokens": 0, "running_sequences": 0, "cache_use": 0}


def model_args(model, **engine_args):
    """Small enough to share a card."""
    args = {"model": model.path, "num_cpus": 1}
    if torch.cuda.is_available():
        args["num_gpus"] = 0.1
        engine_args["gpu_memory_utilization"] = 0.05
    return args | {"engine_args": SMALL_ENGINE | engine_args}


def target_args(model, **engine_args):
    """With a budget that cuts a few contexts into several shards."""
    keys = {"name": "tiny", "budget_tokens": 1024, "tool_parser": "hermes"}
    return model_args(model, **engine_args) | keys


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
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=API_KEY, max_retries=0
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

    def loads(self, deployment="Target"):
        handle = serve.get_deployment_handle(deployment, self.name)
        return handle.broadcast("record_autoscaling_stats").results()

    def post(self, contexts, **keys):
        return self.http.post("/v1/decision", json={"schema": SCHEMA, "contexts": contexts} | keys)

    def decide(self, contexts, **keys):
        response = self.post(contexts, **keys)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, body):
        keys = {"model": "tiny", "prompt": "", "stream": True}
        for chunk in self.openai.completions.create(**keys, extra_body=body):
            yield chunk.model_dump()

    @contextmanager
    def left_open(self, path, body):
        """Sends a request, and hangs up without reading the answer."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {API_KEY}\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            yield

    @contextmanager
    def under_load(self, num_clients=4, num_contexts=48):
        """Clients repeat a request each. Every answer must be whole, in order and as at first."""
        batches = [make_contexts(num_contexts, seed) for seed in range(num_clients)]
        expected = [probabilities(self.decide(batch)) for batch in batches]

        def check(n):
            assert probabilities(self.decide(batches[n])) == pytest.approx(expected[n], abs=1e-4)

        with repeating(check, num_clients):
            yield


@contextmanager
def repeating(action, num_clients):
    """Each client calls `action` with its number, over and over. Failures are raised at the end."""
    stop = threading.Event()

    def repeat(number):
        action(number)
        while not stop.is_set():
            action(number)

    with ThreadPoolExecutor(num_clients) as pool:
        clients = pool.map(repeat, range(num_clients))
        try:
            yield
        finally:
            stop.set()
        assert len(list(clients)) == num_clients
