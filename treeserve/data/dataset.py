import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from ray.data import ActorPoolStrategy, Dataset
from ray.serve.handle import DeploymentHandle
from ray.util.annotations import RayDeprecationWarning

from decision.calibration.compatibility import check_setup
from decision.schema.parse import read_fields
from treeserve.data.handle import HandleBackend
from treeserve.data.labeller import Labeller
from treeserve.data.pools import Pool, choose_engine_pool
from treeserve_client.client import Client
from treeserve_client.options import DecideOptions, RowOptions, split_row_options, write_task
from treeserve_client.schemas import Schema, SchemaAdapter
from treeserve_client.tables.labelling import make_reader
from treeserve_client.wire.request import Task

# While one batch ends, the next keeps the engine full.
_BATCHES_PER_ACTOR = 2
# Ray Data's default has no end, so a row that kills engines would stall the job for ever.
_MAX_RETRIES = 5
# Of a running application. Each keeps eight requests open, so these fill several replicas.
_MAX_CALLERS = 4


class DataOptions(RowOptions, DecideOptions):
    pass


def decide(
    dataset: Dataset,
    schema: Schema,
    *,
    probabilities: bool = False,
    adapter: str | None = None,
    url: str | None = None,
    api_key: str | None = None,
    handle: DeploymentHandle[Any] | None = None,
    model: str | None = None,
    engine_args: Mapping[str, Any] | None = None,
    embedder: str | None = None,
    num_gpus: float | None = None,
    num_cpus: float | None = None,
    concurrency: int | tuple[int, int] | None = None,
    batch_size: int = 1024,
    **options: Unpack[DataOptions],
) -> Dataset:
    """The dataset with each row's answers in further columns, as `treeserve decide` writes them.

    With `url` or `handle`, a running application answers. Otherwise a pool of engines does.
    Raises `InvalidRequestError` at once for a mistake that needs no row and no model to find.
    """
    spec, keys = split_row_options(options)
    task = write_task(SchemaAdapter(schema), keys) | {"model": adapter}
    parsed, spec = Task.from_data(task), spec.for_task(task)
    check_setup(parsed, read_fields(parsed))
    if known := dataset.schema(fetch_if_missing=False):
        make_reader(spec, known.names)

    if not (url or handle):
        pool = choose_engine_pool(model, adapter, engine_args or {}, embedder, num_gpus, num_cpus)
    elif (url and handle) or model or engine_args or embedder or num_gpus:
        raise ValueError("give only one of: url; handle; a model with its engine's settings")
    else:
        key = api_key or os.environ.get("TREESERVE_API_KEY")  # which other nodes may lack
        pool = Pool(partial(_connect, url, key, handle), {"num_cpus": num_cpus or 0}, _MAX_CALLERS)
    sizes = concurrency or (1, pool.max_actors)
    least, most = (sizes, sizes) if isinstance(sizes, int) else sizes
    actors = ActorPoolStrategy(
        min_size=least,
        max_size=most,
        max_concurrent_calls_per_actor=_BATCHES_PER_ACTOR,
        enable_true_multi_threading=True,
    )
    # A block goes to one actor, and is done again whole if that actor dies.
    blocks = dataset.repartition(target_num_rows_per_block=batch_size)
    # Ray deprecates `max_task_retries` here, and has nothing in its place yet.
    with warnings.catch_warnings(action="ignore", category=RayDeprecationWarning):
        return blocks.map_batches(
            Labeller,
            fn_constructor_args=(pool.open_client, task, spec, Path.cwd(), probabilities),
            batch_size=batch_size,
            batch_format="pyarrow",
            udf_modifying_row_count=False,
            compute=actors,
            max_task_retries=_MAX_RETRIES,
            **pool.resources,
        )


def _connect(url: str | None, api_key: str | None, handle: DeploymentHandle[Any] | None) -> Client:
    if handle:
        return Client.of(HandleBackend(handle))
    assert url
    return Client(url, api_key=api_key)
