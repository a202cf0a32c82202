"""The two commands that serve, as processes outside the checkout."""

import socket
import subprocess
import sys
from importlib import metadata

import httpx
import pytest
import torch

from tests.support.cluster import HASH_APP
from tests.support.command import one_line, treeserve
from tests.support.schemas import ROOT
from tests.support.servers import (
    home_without_cloud_probes,
    started,
    wait_for,
    write_config,
)

REQUEST = {"contexts": ["Charged twice."], "schema": {"urgent": {"type": "boolean"}}}


def fail_to_serve(*arguments):
    """The line that says why."""
    process = treeserve("serve", *arguments)
    assert (process.returncode, process.stdout) == (1, "")
    *progress, line = process.stderr.splitlines()
    assert all(own.startswith("treeserve: ") for own in progress), process.stderr
    assert line.startswith("treeserve cannot serve: ")
    return line


def test_rays_own_serve_run_takes_the_same_config(hash_model, tmp_path):
    config, url = write_config(tmp_path, HASH_APP, model=hash_model.path)
    env = home_without_cloud_probes(tmp_path)
    with started(["serve", "run", config], tmp_path, "Submitted deploy config", env):
        wait_for(lambda: httpx.get(f"{url}/health", timeout=60).is_success)
        assert httpx.post(f"{url}/v1/decision", json=REQUEST).json()["results"][0]["decision"]


def test_the_example_application_builds_before_ray_has_started(tmp_path):
    """That is the order in which `serve run triage_app:build` works."""
    code = "import triage_app; print(triage_app.build({})._bound_deployment.name)"
    env = home_without_cloud_probes(tmp_path) | {"PYTHONPATH": str(ROOT / "examples")}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert "Triage" in output.splitlines()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"modle": "x"}, "target.modle: unknown key"),
        ({"num_gpus": 1, "num_replicas": 64}, "the target needs 64 GPU"),
        ({"model": "STILLBORN", "import_path": HASH_APP}, "ValueError: no room for the cache"),
    ],
    ids=["config", "resources", "engine"],
)
def test_a_failure_to_start_exits_with_its_cause(tmp_path, target, cause):
    config, _ = write_config(tmp_path, **{"model": "unused"} | target)
    assert cause in fail_to_serve(config)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is one")
def test_a_missing_gpu_is_named_after_rays_own_lines_if_verbose(tmp_path):
    config, _ = write_config(tmp_path, model="unused")
    process = treeserve("serve", config, "--device", "gpu", "--verbose")
    assert process.returncode == 1
    assert "Started a local Ray instance" in process.stderr
    assert "no GPU was found" in process.stderr.splitlines()[-1]


def test_a_port_in_use_is_named_with_its_host():
    with socket.create_server(("127.0.0.2", 0)) as listener:
        port = listener.getsockname()[1]
        line = fail_to_serve("--host", "127.0.0.2", "--port", port)
    assert f"cannot listen on 127.0.0.2:{port}" in line


@pytest.mark.parametrize(("text", "cause"), [("{", "Expecting"), ("[]", "must be a JSON object")])
def test_engine_args_that_are_no_object_give_one_line(text, cause):
    assert f"'--engine-args': {cause}" in one_line(treeserve("serve", "--engine-args", text))


def test_engine_args_are_checked_before_ray_starts():
    process = treeserve("serve", "--engine-args", '{"tensor_parallel_size": 0}')
    assert "--engine-args: tensor_parallel_size must be a whole" in one_line(process, status=1)


def test_the_version_is_the_installed_one():
    process = treeserve("--version")
    assert (process.returncode, process.stdout) == (
        0,
        f"treeserve {metadata.version('treeserve')}\n",
    )
