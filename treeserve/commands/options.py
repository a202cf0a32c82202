"""The options that commands share, and what they are turned into."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from decision import DecisionRequest
from decision.calibration.compatibility import check_setup
from decision.schema.parse import read_fields
from treeserve.backend import DEFAULT_EMBEDDER, DEFAULT_MODEL, Backend
from treeserve.calibration.dataset import Dataset
from treeserve.environment import Device
from treeserve.examples import load_examples
from treeserve.files.source import Source, blaming
from treeserve.files.table import FileError
from treeserve.remote import RemoteModels
from treeserve_client.options import write_options
from treewire.json_input import parse_json
from treewire.profile import Profile

NO_EMBEDDER = "none"


def file_argument(name: str, about: str) -> Any:
    return typer.Argument(exists=True, dir_okay=False, metavar=name, help=about)


SchemaFile = Annotated[Path, file_argument("SCHEMA", "A JSON file.")]
DataFiles = Annotated[
    list[Path], file_argument("DATA...", "Any labels are in the column of their field's name.")
]
Url = Annotated[str | None, typer.Option(help="A server. Without one, the model runs here.")]
ModelName = Annotated[
    str | None, typer.Option(help="To run here. By default, SmolLM2-1.7B-Instruct.")
]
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
Column = Annotated[str | None, typer.Option(help="Of the texts. By default, text.")]
Encoding = Annotated[str, typer.Option(help="Of the input.")]


def read_request(
    schema_path: Path, keys: Mapping[str, Any], column: str | None, encoding: str
) -> dict[str, Any]:
    """All but its contexts, checked as far as it can be without a model. Defaults are left out."""
    with blaming(schema_path):
        body = {"contexts": [""], "schema": parse_json(schema_path.read_bytes(), "the schema")}
        read_fields(DecisionRequest.from_data(body))
    fields = read_fields(body | write_options({**keys, "examples": []}))
    path = keys["examples"]
    examples = load_examples(Source.open(path, column, encoding), fields) if path else []
    request = DecisionRequest.from_data(body | write_options({**keys, "examples": examples}))
    check_setup(request, fields)
    data = request.model_dump(exclude={"contexts", "calibration"}, exclude_defaults=True)
    return data | ({"calibration": request.calibration.model_dump()} if request.calibration else {})


def open_dataset(
    paths: Sequence[Path], request: Mapping[str, Any], column: str | None, encoding: str
) -> Dataset:
    examples = [example["context"] for example in request.get("examples", [])]
    sources = [Source.open(path, column, encoding) for path in paths]
    return Dataset(sources, read_fields(request), examples)


def check_output(path: Path | None, *inputs: Any) -> None:
    """Before the model's work, which a bad path would waste."""
    if path is None:
        return
    if any(other and path.resolve() == Path(other).resolve() for other in inputs):
        raise FileError(f"{path}: is an input or another output; choose another name")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FileError(f"{path}: cannot be written there")


def choose_backend(
    url: str | None,
    model: str | None,
    engine_args: str | None,
    device: Device | None,
    embedder: str | None,
    profile: Profile | None = None,
) -> Backend:
    from treeserve.local import LocalEmbedder, LocalModels, LocalTarget

    if url and (model or engine_args or device):
        raise typer.BadParameter(
            "a server has its own model; leave out --model, --engine-args and --device"
        )
    if url and embedder not in (None, NO_EMBEDDER):
        raise typer.BadParameter("a server has its own embedder; leave out --embedder")
    try:
        if url:
            return RemoteModels(url)
        if not isinstance(args := json.loads(engine_args or "{}"), dict):
            raise ValueError("must be a JSON object")
    except ValueError as error:
        raise typer.BadParameter(
            str(error), param_hint="--url" if url else "--engine-args"
        ) from None
    target = LocalTarget(model or DEFAULT_MODEL, args, device)
    if embedder == NO_EMBEDDER:
        return LocalModels(target)
    if not embedder and profile and profile.embedder:
        weights = profile.embedder.weights
        return LocalModels(target, LocalEmbedder(weights.model, weights.revision))
    return LocalModels(target, LocalEmbedder(embedder or DEFAULT_EMBEDDER))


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
