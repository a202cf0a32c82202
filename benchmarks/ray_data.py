"""Rows a second through Ray Data, beside one engine that is given the same rows directly."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

from benchmarks.workloads import SMALL_DRAFT, load_workloads
from tokentree.tasks import map_concurrently
from treeserve.environment import keep_local
from treeserve.local.models import LocalModels
from treeserve.local.target import LocalTarget
from treeserve.local.targets import Targets

_REQUEST_ROWS = 1024


async def time_engine(
    model: str, args: dict[str, Any], schema: dict[str, Any], texts: list[str]
) -> float:
    """Warmed up, and with a second request always waiting, so that it never runs dry."""
    models = LocalModels(Targets([LocalTarget(model, args)]))

    async def send(contexts: list[str]) -> None:
        await models.decide({"schema": schema, "contexts": contexts, "top_probabilities": 0})

    try:
        await send([text[::-1] for text in texts[:64]])
        batches = [texts[n : n + _REQUEST_ROWS] for n in range(0, len(texts), _REQUEST_ROWS)]
        started = time.perf_counter()
        await map_concurrently(send, batches, 2)
        return time.perf_counter() - started
    finally:
        await models.close()


def time_ray_data(
    model: str, args: dict[str, Any], schema: dict[str, Any], texts: list[str]
) -> tuple[float, float]:
    """Until its one actor is up, and from then to the last row."""
    import ray

    from treeserve.data import decide
    from treeserve.serve.cluster import start_local_ray

    def is_up() -> bool:
        actors = ray._private.state.actors(actor_state_name="ALIVE").values()
        return any("MapWorker" in actor["ActorClassName"] for actor in actors)

    start_local_ray()
    try:
        rows = ray.data.from_arrow(pa.table({"text": texts}))
        answered = decide(rows, schema, model=model, engine_args=args, concurrency=1)
        with ThreadPoolExecutor(1) as thread:
            began, job = time.perf_counter(), thread.submit(answered.materialize)
            while not (is_up() or job.done()):
                time.sleep(0.1)
            started, answered, ended = time.perf_counter(), job.result(), time.perf_counter()
        assert [row["error"] for row in answered.iter_rows()] == [None] * len(texts)
        return started - began, ended - started
    finally:
        ray.shutdown()


def main(
    data: Annotated[Path, typer.Argument(help="Banking77's train.csv.")],
    model: str = SMALL_DRAFT,
    engine_args: Annotated[str, typer.Option(help="A JSON object.")] = "{}",
    rows: int = 10_240,
) -> None:
    keep_local()
    workload = load_workloads(data, None)["ticket12"]
    job = model, json.loads(engine_args), workload.schema, workload.take(rows)
    start_s, ray_data_s = time_ray_data(*job)
    engine_s = asyncio.run(time_engine(*job))
    figures = {
        "engine_rows_per_s": rows / engine_s,
        "ray_data_rows_per_s": rows / ray_data_s,
        "share": engine_s / ray_data_s,
        "start_s": start_s,
    }
    print(json.dumps({name: round(figure, 3) for name, figure in figures.items()}))


if __name__ == "__main__":
    typer.run(main)
