"""One `treeserve serve`, outside the checkout, for this folder's tests."""

import os
from typing import NamedTuple

import httpx
import psutil
import pytest

from tests.support.servers import SMALL_ENGINE, is_alive, started, wait_for, write_config

KEY = "sesame"
# A question of 255 options is long in a vocabulary of 400.
LONG_WINDOW = SMALL_ENGINE | {"hf_overrides": {"max_position_embeddings": 16384}}
# Random weights may pad JSON with whitespace without end.
COMPACT = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}


class Server(NamedTuple):
    url: str
    process: psutil.Process
    key: str = KEY

    def post(self, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
        return httpx.post(self.url + path, headers=headers, timeout=600, **options)

    def decide(self, schema, contexts, **keys):
        response = self.post("/v1/decision", json={"schema": schema, "contexts": contexts} | keys)
        return response.raise_for_status().json()["results"]


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    engine_args = LONG_WINDOW | COMPACT
    config, url = write_config(folder, model="replaced", name="tiny", engine_args=engine_args)
    command = ["treeserve", "serve", config, "--model", tiny_model("qwen3").path]
    env = os.environ | {"TREESERVE_API_KEY": KEY}
    with started(command, folder, f"treeserve is ready at {url}", env) as process:
        yield Server(url, psutil.Process(process.pid))
        children = psutil.Process(process.pid).children(recursive=True)
    assert process.returncode == 0
    wait_for(lambda: not any(map(is_alive, children)), seconds=60)


@pytest.fixture
def key_in_environment(monkeypatch):
    monkeypatch.setenv("TREESERVE_API_KEY", KEY)
