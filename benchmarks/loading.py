"""The memory that one engine's processes take on CPUs: at most while it starts, and afterwards."""

import asyncio
import json
import threading
import time

import psutil
import typer

from benchmarks.start import measure_gb
from treepass.frontend.engine import Engine


async def run(model: str) -> None:
    samples, is_started = [], threading.Event()

    def sample() -> None:
        while not is_started.wait(0.1):
            samples.append(measure_gb(psutil.Process()))

    threading.Thread(target=sample, daemon=True).start()
    started = time.perf_counter()
    engine = await Engine.start(model, {})
    is_started.set()
    figures = {"peak_gb": max(samples), "idle_gb": measure_gb(psutil.Process())}
    figures["start_s"] = time.perf_counter() - started
    engine.shutdown()
    print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}))


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    asyncio.run(run(model))


if __name__ == "__main__":
    typer.run(main)
