"""Times `treeserve serve` from its launch to its first answer, and adds up its memory."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import typer

from benchmarks.rig import wait_for_answer
from benchmarks.workloads import PromptVersion, Workload, load_workloads

_REQUEST = Path(__file__).parents[1] / "examples/request.json"


def measure_gb(server: psutil.Process) -> float:
    """Pages that processes share count once."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return round(total / 1e9, 1)


def time_beside_bulk(url: str, tickets: Workload) -> dict[str, list[float]]:
    """Seconds for one ticket, on the idle server and while a bulk job runs."""

    def time_tickets(count: int) -> float:
        body = tickets.keys | {"contexts": tickets.take(count)}
        return round(
            httpx.post(url, json=body, timeout=None).raise_for_status().elapsed.total_seconds(), 1
        )

    time_tickets(1)
    times = {"idle_s": [time_tickets(1) for _ in range(3)], "beside_bulk_s": []}
    with ThreadPoolExecutor() as threads:
        bulk = threads.submit(time_tickets, 32)
        while not wait([bulk], timeout=7).done:
            times["beside_bulk_s"].append(time_tickets(1))
    return times | {"bulk_s": [bulk.result()]}


def main(
    data: Annotated[
        Path | None, typer.Argument(help="Banking77's train.csv, to also time ticket12.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="In place of the default one.")] = None,
    port: int = 8000,
    prompt_version: PromptVersion = None,
) -> None:
    command = [Path(sys.executable).with_name("treeserve"), "serve", f"--port={port}"]
    command += [config] if config else []
    started = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            wait_for_answer(port, "/v1/decision", json.loads(_REQUEST.read_bytes()))
            figures = {"first_answer_s": round(time.perf_counter() - started)}
            next(line for line in server.stdout if "ready" in line)
            figures["ready_s"] = round(time.perf_counter() - started)
            print(json.dumps(figures | {"memory_gb": measure_gb(server)}), flush=True)
            if data:
                url = f"http://127.0.0.1:{port}/v1/decision"
                tickets = load_workloads(data, prompt_version)["ticket12"]
                print(json.dumps(time_beside_bulk(url, tickets)))
        finally:
            server.terminate()


if __name__ == "__main__":
    typer.run(main)
