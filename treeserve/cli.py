import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import typer

from decision import DecisionError
from decision.request import Layout, Truncation
from treeserve.backend import DEFAULT_MODEL, Backend, LocalModel
from treeserve.connection import Connection
from treeserve.environment import keep_local
from treeserve.files.table import FileError
from treeserve.labelling import Labelling, Source, read_request
from treeserve.worker import answer_lines

app = typer.Typer(
    help="Typed decisions with probabilities, from one forward pass.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Url = Annotated[str | None, typer.Option(help="A server. Without one, the model runs here.")]
_Model = Annotated[str | None, typer.Option(help="To run here. By default, SmolLM2-1.7B-Instruct.")]
_EngineArgs = Annotated[str | None, typer.Option(help="vLLM's, as JSON, for a model run here.")]
_Column = Annotated[str | None, typer.Option(help="Of the texts. By default, text.")]
_Encoding = Annotated[str, typer.Option(help="Of the input.")]
_Instructions = Annotated[str, typer.Option(help="Shown to the model with the fields.")]
_Layout = Annotated[Layout, typer.Option(help="question asks each field on its own.")]
_Truncate = Annotated[Truncation | None, typer.Option(help="What to keep of an over-long text.")]


def main() -> None:
    """Every foreseen failure is one line."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message())
    except (FileError, DecisionError) as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


@app.command()
def decide(
    schema: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, metavar="SCHEMA", help="A JSON file."),
    ] = None,
    input_: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, metavar="INPUT", help=".csv, .jsonl or .txt"),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Resumed if it is unfinished."),
    ] = None,
    column: _Column = None,
    url: _Url = None,
    model: _Model = None,
    engine_args: _EngineArgs = None,
    instructions: _Instructions = "",
    layout: _Layout = "catalogue",
    truncate: _Truncate = None,
    encoding: _Encoding = "utf-8",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Begin the output anew.")] = False,
    worker: Annotated[
        bool, typer.Option("--worker", help="Answer a JSON request a line on standard input.")
    ] = False,
) -> None:
    """Label each row of a file. Exits with 1 if any row failed."""
    backend = _choose_backend(url, model, engine_args)
    if worker:
        if schema or output or column or instructions or truncate or layout != "catalogue":
            raise typer.BadParameter("--worker takes the schema and its options from each line")
        with _running(backend) as (runner, stdout):
            answer_lines(runner, backend, sys.stdin.buffer, stdout)
        return
    if not (schema and input_):
        raise typer.BadParameter("give SCHEMA and INPUT, or --worker")
    options = {"instructions": instructions, "layout": layout, "truncate": truncate}
    labelling = Labelling(
        read_request(schema, options), Source.open(input_, column, encoding), output
    )
    try:
        with _running(backend) as (runner, stdout):
            done = runner.run(labelling.run(backend, stdout, overwrite))
    except KeyboardInterrupt:
        _fail("interrupted" + (". The same command resumes." if output else ""), 130)
    if done.num_failed:
        _fail(
            f"{done.num_failed:,} of {done.num_rows:,} rows failed; each says why in its place", 1
        )


@app.command()
def serve(
    config: Annotated[
        Path | None, typer.Argument(help="A Ray Serve config. By default, SmolLM2-1.7B-Instruct.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="In place of the config's model, with no drafter.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="In place of the config's port.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For Prometheus. By default, any free one.")
    ] = None,
) -> None:
    """Serve decisions and text from this machine until interrupted."""
    keep_local()
    # Ray reads the environment as it is imported, and takes a second that --help should not.
    from deployments.config import ConfigError
    from treeserve.server import StartError, run_server
    from treeserve.server_config import load_config

    try:
        path = config or Path(str(resources.files("treeserve") / "local.yaml"))
        run_server(
            load_config(path, model=model, port=port),
            metrics_port,
            on_ready=lambda url: typer.echo(f"treeserve is ready at {url} (API docs: {url}/docs)"),
        )
    except (ConfigError, StartError) as error:
        typer.echo(f"treeserve cannot serve: {error}", err=True)
        raise typer.Exit(1) from None


def _choose_backend(url: str | None, model: str | None, engine_args: str | None) -> Backend:
    if url and (model or engine_args):
        raise typer.BadParameter("a server has its own model; leave out --model and --engine-args")
    try:
        if url:
            return Connection(url)
        if not isinstance(args := json.loads(engine_args or "{}"), dict):
            raise ValueError("must be a JSON object")
    except ValueError as error:
        raise typer.BadParameter(
            str(error), param_hint="--url" if url else "--engine-args"
        ) from None
    return LocalModel(model or DEFAULT_MODEL, args)


@contextmanager
def _running(backend: Backend) -> Iterator[tuple[asyncio.Runner, BinaryIO]]:
    """Also gives standard output, to which nothing else can then write: vLLM logs there."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with os.fdopen(os.dup(1), "wb") as stdout, asyncio.Runner() as runner:
        os.dup2(2, 1)
        try:
            yield runner, stdout
        finally:
            runner.run(backend.close())


def _fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"treeserve: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
