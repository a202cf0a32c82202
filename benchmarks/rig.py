"""Servers on this machine, and a client for them."""

import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import httpx
import psutil
import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from deployments.router.placement import PrefixRouter
from treeserve.serve.cluster import start_local_ray

AT_RANDOM = "at-random-"


class SwitchableRouter(PrefixRouter):
    """Places requests whose id says so at random, so that one deployment measures both ways."""

    async def choose_replicas(self, candidate_replicas: list, pending_request: Any = None) -> list:
        if pending_request and pending_request.metadata.request_id.startswith(AT_RANDOM):
            return [[random.choice(candidate_replicas)]]
        return await super().choose_replicas(candidate_replicas, pending_request)


@contextmanager
def serving(args: dict[str, Any], port: int) -> Iterator[Callable[[], None]]:
    """Gives a function that waits until the application is up."""
    router = {"request_router_class": "benchmarks.rig.SwitchableRouter"}
    application = {
        "name": "treeserve",
        "import_path": "deployments.app:build_app",
        "args": args,
        "deployments": [{"name": "Target", "request_router_config": router}],
    }
    start_local_ray(log_to_driver=False)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
        yield _wait_for_application
    finally:
        ray.shutdown()


def _wait_for_application() -> None:
    while (status := serve.status().applications["treeserve"]).status != "RUNNING":
        if status.status == "DEPLOY_FAILED":
            raise RuntimeError(status)
        time.sleep(0.5)


def wait_for_answer(port: int, path: str, body: dict[str, Any]) -> None:
    """From a server that may still be starting."""
    while True:
        with suppress(httpx.TransportError):
            if httpx.post(f"http://127.0.0.1:{port}{path}", json=body, timeout=None).is_success:
                return
        time.sleep(0.25)


def connect(port: int) -> aiohttp.ClientSession:
    # Idle connections are dropped before a server would, so that none is reused as it closes.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", connector=connector, timeout=aiohttp.ClientTimeout()
    )


def find_processes(deployment: str) -> list[psutil.Process]:
    """Its replicas, and their engines."""
    application = _get_global_client().get_serve_details()["applications"]["treeserve"]
    replicas = [
        psutil.Process(r["pid"]) for r in application["deployments"][deployment]["replicas"]
    ]
    return replicas + [child for replica in replicas for child in replica.children(recursive=True)]


def measure_mib(processes: list[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 2**20


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    keys: dict[str, Any]

    async def decide(self, contexts: list[str], id_prefix: str = "", **keys: Any) -> dict | None:
        """None for a 429. Any other failure is raised."""
        body = self.keys | {"contexts": contexts} | keys
        headers = {"X-Request-Id": f"{id_prefix}{uuid.uuid4()}"}
        async with self.session.post("/v1/decision", json=body, headers=headers) as response:
            if response.status not in (200, 429):
                raise RuntimeError(await response.text())
            reply = await response.json()
            return reply if response.ok else None

    async def time_gaps_ms(self, prompt: str, gaps: list[float]) -> None:
        """Streams one chat, and notes the time between its chunks as they come."""
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 512}
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        async with self.session.post("/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            last = None
            async for line in response.content:
                if b'"token_ids":[' in line:
                    now = time.perf_counter()
                    gaps += [1000 * (now - last)] if last else []
                    last = now

    async def time_ms(self, contexts: list[str], **keys: Any) -> float:
        started = time.perf_counter()
        assert await self.decide(contexts, **keys)
        return 1000 * (time.perf_counter() - started)
