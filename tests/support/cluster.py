"""The application on a real Ray cluster, and load to put on it."""

import json
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import pytest
import ray
import torch
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.serve.context import _get_global_client, _set_global_client
from ray.serve.schema import ServeDeploySchema

from tests.support.servers import SMALL_ENGINE, free_port, wait_for
from treeserve.serve.cluster import start_local_ray

API_KEY = "a test's key"
SCHEMA = {
    "kind": {"type": "enum", "choices": ["time", "timer", "billing"]},
    "stars": {"type": "integer", "minimum": 1, "maximum": 12},
}
HASH_APP = "tests.support.hash_app:build_app"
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


def hash_args(model, **keys):
    return {"model": model.path, "num_cpus": 0, "num_gpus": 0} | keys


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
    builder: str = "deployments.app:build_app"
    prefix: str = ""

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}{self.prefix}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=600,
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0)

    def deploy(self, args, deployments=None):
        """As `serve deploy` does. Returns once the update is complete."""
        self.args, previous = args, {replica["replica_id"] for replica in self.replicas("Router")}
        application = {
            "name": self.name,
            "import_path": self.builder,
            "route_prefix": self.prefix or "/",
            "args": args,
            "runtime_env": {"env_vars": {"TREESERVE_API_KEY": API_KEY}},
            "deployments": deployments or [],
        }
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
        wait_for(lambda: {replica["replica_id"] for replica in self.replicas("Router")} - previous)
        self.wait_until_running()

    def wait_until_running(self):
        def is_running():
            application = self._describe()
            assert application["status"] != "DEPLOY_FAILED", application
            return application["status"] == "RUNNING"

        wait_for(is_running)

    def _describe(self):
        """As plain data. `serve.status` pickles our request router again for each call."""
        return _get_global_client().get_serve_details()["applications"].get(self.name, {})

    def replicas(self, deployment="Target", state="RUNNING"):
        replicas = self._describe().get("deployments", {}).get(deployment, {}).get("replicas", [])
        return [replica for replica in replicas if state in (None, replica["state"])]

    def ask_all(self, deployment, method):
        return serve.get_deployment_handle(deployment, self.name).broadcast(method).results()

    def loads(self, deployment="Target"):
        return self.ask_all(deployment, "record_autoscaling_stats")

    def chat(self, text="Hello", length=24, **keys):
        """The chunks of a streamed chat."""
        return self.openai.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": text}],
            max_completion_tokens=length,
            stream=True,
            extra_body=keys,
        )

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
    def left_open(self, path, body, num_bytes=None):
        """Sends a request, or so much of its body, and hangs up at the end of the block."""
        data = json.dumps(body).encode()
        head = f"POST {self.prefix}{path} HTTP/1.1\r\nHost: test\r\n"
        head += f"Authorization: Bearer {API_KEY}\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode())
            connection.sendall(data[:num_bytes])
            yield connection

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
        wanted = f"ray_treeserve_{name}"
        # Ray's own metrics are thousands of lines, which are slow to parse.
        text = "\n".join(line for line in text.splitlines() if wanted in line)
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        return [s.value for s in samples if s.name == wanted and labels.items() <= s.labels.items()]

    def read_logs(self):
        files = [path for path in self.logs.rglob("*") if path.is_file()]
        return "".join(path.read_text(errors="replace") for path in files)


def leave_cluster():
    """Quicker than `serve.shutdown`, which waits for every replica to start or to drain."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        client.shutdown_cached_handles()
    _set_global_client(None)
    ray.shutdown()


@contextmanager
def running_cluster():
    port, metrics_port = free_port(), free_port()
    logs = start_local_ray(
        num_cpus=8,
        log_to_driver=False,
        _metrics_export_port=metrics_port,
        _system_config={"metrics_report_interval_ms": 1000},
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        yield Cluster(port, metrics_port, logs)
    finally:
        leave_cluster()
