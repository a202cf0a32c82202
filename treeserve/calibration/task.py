"""A task, checked as far as it can be without a model."""

from collections.abc import Mapping
from typing import Any

from decision.calibration.compatibility import check_setup
from decision.schema.parse import read_fields
from treeserve.calibration.rows.examples import load_examples
from treeserve.calibration.rows.opening import is_table
from treeserve.files.table import ReadOptions
from treeserve_client.options import write_task
from treeserve_client.schemas import Schema, SchemaAdapter
from treeserve_client.wire.request import Task


def read_task(schema: Schema, keys: Mapping[str, Any], reading: ReadOptions) -> Task:
    """Its `examples` may be a labelled table. Raises `FileError` or `InvalidRequestError`."""
    adapter, examples = SchemaAdapter(schema), keys.get("examples")
    task = Task.from_data(write_task(adapter, {**keys, "examples": []}))
    fields = read_fields(task)
    if is_table(examples):
        examples = load_examples(examples, reading, fields)
    if examples:
        task = Task.from_data(write_task(adapter, {**keys, "examples": examples}))
    check_setup(task, fields)
    return task
