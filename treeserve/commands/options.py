"""The options that commands share, and what they are turned into."""

import asyncio
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from decision.calibration.compatibility import check_setup
from decision.schema.parse import read_fields
from treeserve_client.backend import Backend
from treeserve.calibration.dataset import Dataset
from treeserve.calibration.examples import load_examples
from treeserve.commands.schemas import load_schema
from treeserve.environment import Device
from treeserve.files.source import Sources, blaming
from treeserve.files.table import FileError, ReadOptions
from treeserve_client.options import write_options
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import DecisionRequest


def schema_argument() -> Any:
    about = "A JSON or YAML file, or a pydantic model as module:Class or file.py:Class."
    return typer.Argument(metavar="SCHEMA", help=about)


def rows_argument(name: str, about: str) -> Any:
    """Files, folders, or - for standard input."""
    return typer.Argument(exists=True, allow_dash=True, metavar=name, help=about)


Schema = Annotated[str, schema_argument()]
DataFiles = Annotated[
    list[Path], rows_argument("DATA", "Any labels are in the column of their field's name.")
]
Url = Annotated[str | None, typer.Option(help="A server. Without one, the model runs here.")]
EngineArgs = Annotated[str | None, typer.Option(help="vLLM's, as JSON, for a model run here.")]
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
    float, typer.Option(min=0, max=0.9, help="The share of labelled rows kept for guarantees.")
]
EscapesFormulas = Annotated[
    bool,
    typer.Option(
        help="In CSV and TSV, put ' before what a spreadsheet would run.", rich_help_panel="Output"
    ),
]


def read_request(
    schema: str, keys: Mapping[str, Any], reading: ReadOptions, adapter: str | None = None
) -> dict[str, Any]:
    """All but its contexts, checked as far as it can be without a model. Defaults are left out."""
    with blaming(schema):
        body = {"contexts": [""], "schema": load_schema(schema), "model": adapter}
        read_fields(DecisionRequest.from_data(body))
    fields = read_fields(body | write_options({**keys, "examples": []}))
    path = keys["examples"]
    examples = load_examples(path, reading, fields) if path else []
    request = DecisionRequest.from_data(body | write_options({**keys, "examples": examples}))
    check_setup(request, fields)
    data = request.model_dump(exclude={"contexts", "calibration"}, exclude_defaults=True)
    return data | ({"calibration": request.calibration.model_dump()} if request.calibration else {})


def open_dataset(sources: Sources, request: Mapping[str, Any]) -> Dataset:
    examples = [example["context"] for example in request.get("examples", [])]
    return Dataset(sources, read_fields(request), examples)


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


def find_profile(request: Mapping[str, Any]) -> Profile | None:
    return Profile.model_validate(request["calibration"]) if "calibration" in request else None


@contextmanager
def running(backend: Backend) -> Iterator[tuple[asyncio.Runner, BinaryIO]]:
    """Also gives standard output, to which nothing else can write meanwhile: vLLM logs there."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with os.fdopen(os.dup(1), "wb") as stdout, asyncio.Runner() as runner:
        os.dup2(2, 1)
        try:
            yield runner, stdout
        finally:
            runner.run(backend.close())
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)
