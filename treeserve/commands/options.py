"""The options that commands share, and what they are turned into."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from decision.schema.parse import read_fields
from treeserve.calibration.options import MAX_HELD_OUT
from treeserve.calibration.task import read_task
from treeserve.commands.schemas import load_schema
from treeserve.environment import Device
from treeserve.files.source import blaming
from treeserve.files.table import FileError, ReadOptions
from treeserve_client.wire.request import Task


def schema_argument() -> Any:
    about = "A JSON or YAML file, or a pydantic model as module:Class or file.py:Class."
    return typer.Argument(metavar="SCHEMA", help=about)


def rows_argument(name: str, about: str) -> Any:
    """Files, folders, or - for standard input."""
    return typer.Argument(exists=True, allow_dash=True, metavar=name, help=about)


def json_option(about: str) -> Any:
    return typer.Option(parser=_parse_object, metavar="JSON", help=about)


def _parse_object(text: str) -> dict[str, Any]:
    try:
        args = json.loads(text or "{}")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if not isinstance(args, dict):
        raise typer.BadParameter("must be a JSON object")
    return args


Schema = Annotated[str, schema_argument()]
DataFiles = Annotated[
    list[Path], rows_argument("DATA", "Any labels are in the column of their field's name.")
]
Url = Annotated[str | None, typer.Option(help="A server. Without one, the model runs here.")]
EngineArgs = Annotated[dict[str, Any] | None, json_option("vLLM's, for a model run here.")]
DeviceName = Annotated[
    Device | None,
    typer.Option(help="Where a model runs here. By default, on a GPU if there is one."),
]
EmbedderName = Annotated[
    str | None,
    typer.Option(help="To run here, or none. By default, the profile's or all-MiniLM-L6-v2."),
]
UsesCache = Annotated[
    bool,
    typer.Option("--cache/--no-cache", help="Keep the model's scores on disk, and reuse them."),
]
HeldOut = Annotated[
    float,
    typer.Option(min=0, max=MAX_HELD_OUT, help="The share of labelled rows kept for guarantees."),
]
EscapesFormulas = Annotated[
    bool,
    typer.Option(
        help="In CSV and TSV, put ' before what a spreadsheet would run.", rich_help_panel="Output"
    ),
]


def read_schema(argument: str) -> dict[str, Any]:
    """Checked by itself, so that a mistake in it names its file."""
    with blaming(argument):
        task = Task.from_data({"schema": load_schema(argument)})
        read_fields(task)
    return task.schema_


def read_request(
    schema: str, keys: Mapping[str, Any], reading: ReadOptions, adapter: str | None = None
) -> dict[str, Any]:
    """A task as JSON. Defaults are left out."""
    task = read_task(read_schema(schema), {**keys, "model": adapter}, reading)
    data = task.model_dump(exclude={"calibration"}, exclude_defaults=True)
    return data | ({"calibration": task.calibration.model_dump()} if task.calibration else {})


def check_output(path: Path | None, *inputs: Any) -> None:
    """Before the model's work, which a bad path would waste."""
    if path is None:
        return
    if any(other and path.resolve() == Path(other).resolve() for other in inputs):
        raise FileError(f"{path}: is an input or another output; choose another name")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FileError(f"{path}: cannot be written there")
    if path.is_file() and not os.access(path.resolve().parent, os.W_OK):
        raise FileError(f"{path}: cannot be replaced, as its folder is read-only")
