"""One `treeserve serve`, outside the checkout, for this folder's tests."""

import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import pytest

from tests.support.command import treeserve
from tests.support.servers import SMALL_ENGINE, is_alive, started, wait_for, write_config

KEY = "sesame"
QUEUE_TOKENS = 1_000_000
# A question of 255 options is long in a vocabulary of 400.
LONG_WINDOW = SMALL_ENGINE | {"hf_overrides": {"text_config": {"max_position_embeddings": 16384}}}
# Random weights may pad JSON with whitespace without end.
COMPACT = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}


class Server(NamedTuple):
    url: str
    process: psutil.Process
    output: Path
    """All that it has printed."""
    key: str = KEY

    def post(self, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
        return httpx.post(self.url + path, headers=headers, timeout=600, **options)

    @contextmanager
    def streaming(self, **keys):
        """Gives the lines of a completion that has begun."""
        body = {"prompt": "a", "stream": True, "ignore_eos": True} | keys
        options = {"json": body, "headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 600}
        with httpx.stream("POST", f"{self.url}/v1/completions", **options) as response:
            assert response.status_code == 200, response.read()
            yield filter(None, response.iter_lines())

    def find_engine(self):
        children = self.process.children(recursive=True)
        [engine] = [c for c in children if is_alive(c) and c.name().startswith("VLLM::EngineCor")]
        return engine

    def decide(self, schema, contexts, **keys):
        response = self.post("/v1/decision", json={"schema": schema, "contexts": contexts} | keys)
        return response.raise_for_status().json()["results"]


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    engine_args = LONG_WINDOW | COMPACT
    config, url = write_config(
        folder,
        model="replaced",
        name="tiny",
        has_embedder=True,
        engine_args=engine_args,
        router={"max_queued_tokens": QUEUE_TOKENS},
    )
    command = ["treeserve", "serve", config, "--model", tiny_model("idefics3").path]
    env = os.environ | {"TREESERVE_API_KEY": KEY}
    with started(command, folder, f"treeserve is ready at {url}", env) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        yield Server(url, psutil.Process(process.pid), folder / "output.log")
    assert process.returncode == 0
    # Whatever the tests did to it, and through its stop, it printed only its own lines.
    lines = (folder / "output.log").read_text().splitlines()
    assert [line for line in lines if not line.startswith("treeserve")] == []
    wait_for(lambda: not any(map(is_alive, children)), seconds=60)


@pytest.fixture(scope="module")
def run(server, folder):
    """Runs a command on the `schema.json` in the module's own `folder`."""

    def run(arguments):
        command, *rest = arguments.split()
        env = {"TREESERVE_API_KEY": KEY, "PYTHONUTF8": "1", "TREESERVE_CACHE_DIR": folder / "cache"}
        return treeserve(command, "schema.json", *rest, "--url", server.url, cwd=folder, env=env)

    return run


@pytest.fixture
def key_in_environment(monkeypatch):
    monkeypatch.setenv("TREESERVE_API_KEY", KEY)
