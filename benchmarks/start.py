"""Times `treeserve serve` from its launch to its first answer, and adds up its memory."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import typer

_REQUEST = Path(__file__).parents[1] / "examples/request.json"


def measure_gb(server: psutil.Process) -> float:
    """Pages that processes share count once."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return round(total / 1e9, 1)


def main(port: int = 8000) -> None:
    command = [Path(sys.executable).with_name("treeserve"), "serve", f"--port={port}"]
    started = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "ready" in line)
            url = f"http://127.0.0.1:{port}/v1/decision"
            httpx.post(url, content=_REQUEST.read_bytes(), timeout=60).raise_for_status()
            seconds = round(time.perf_counter() - started)
            print(json.dumps({"first_answer_s": seconds, "memory_gb": measure_gb(server)}))
        finally:
            server.terminate()


if __name__ == "__main__":
    typer.run(main)
