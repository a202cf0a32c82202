import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

from tests.support.schemas import ROOT

SCRIPTS = Path(sys.executable).parent
SMALL_ENGINE = {"dtype": "float32", "kv_cache_memory_bytes": 64 * 2**20, "max_num_seqs": 32}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_config(folder, import_path=None, router=None, has_embedder=False, **target):
    """The local config, on a free port, without its drafter, and with other keys for its target."""
    config = yaml.safe_load((ROOT / "configs/local.yaml").read_text())
    port = config["http_options"]["port"] = free_port()
    args = config["applications"][0]["args"]
    args["target"] |= {"engine_args": SMALL_ENGINE} | target
    args["router"] = router or {}
    del args["draft"]
    if not has_embedder:
        del args["embedder"]
    if import_path:
        config["applications"][0]["import_path"] = import_path
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path, f"http://127.0.0.1:{port}"


def home_without_cloud_probes(folder):
    """An environment for Ray's own commands: with this file at home, they ask no metadata host."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {"HOME": str(folder), "VLLM_CACHE_ROOT": str(Path.home() / ".cache/vllm")}


@contextmanager
def started(command, folder, ready_line, env=None):
    """Runs one of the installed scripts in `folder`, and interrupts it afterwards."""
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [SCRIPTS / command[0], *command[1:]], cwd=folder, stdout=output, stderr=output, env=env
        )
    try:
        wait_for(lambda: ready_line in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(120)


def wait_for(condition, seconds=400):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        # A long wait is for engines to start, and asking takes their CPUs.
        time.sleep(0.1 if waited < 5 else 1)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def spawned_by(process):
    """Its children, but for the one that `multiprocessing` keeps for itself."""
    return [c for c in process.children() if "resource_tracker" not in " ".join(c.cmdline())]
