import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import typer

from treeserve.commands import options
from treeserve.commands.flags import with_request_flags
from treeserve.files.source import Source
from treeserve.labelling import Labelling
from treeserve.terminal import fail
from treeserve.worker import answer_lines
from treeserve_client.options import ProfileOptions

_WORKER_OPTIONS = {"worker", "url", "model", "engine_args", "device", "embedder"}


@with_request_flags
def decide(
    context: typer.Context,
    schema: Annotated[Path | None, options.file_argument("SCHEMA", "A JSON file.")] = None,
    input_: Annotated[Path | None, options.file_argument("INPUT", ".csv, .jsonl or .txt")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Resumed if it is unfinished."),
    ] = None,
    column: options.Column = None,
    url: options.Url = None,
    model: options.ModelName = None,
    engine_args: options.EngineArgs = None,
    device: options.DeviceName = None,
    embedder: options.EmbedderName = None,
    encoding: options.Encoding = "utf-8",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Begin the output anew.")] = False,
    worker: Annotated[
        bool, typer.Option("--worker", help="Answer a JSON request a line on standard input.")
    ] = False,
    **keys: Unpack[ProfileOptions],
) -> None:
    """Label each row of a file. Exits with 1 if any row failed."""
    choose_backend = partial(options.choose_backend, url, model, engine_args, device, embedder)
    if worker:
        given = {
            p.name
            for p in context.command.params
            if context.params.get(str(p.name)) not in (None, p.default)
        }
        if given - _WORKER_OPTIONS:
            raise typer.BadParameter("--worker takes the schema and its options from each line")
        with options.running(backend := choose_backend()) as (runner, stdout):
            answer_lines(runner, backend, sys.stdin.buffer, stdout)
        return
    if not (schema and input_):
        raise typer.BadParameter("give SCHEMA and INPUT, or --worker")
    request = options.read_request(schema, keys, column, encoding)
    backend = choose_backend(options.find_profile(request))
    if keys["examples"]:
        options.check_output(output, keys["examples"])
    labelling = Labelling(request, Source.open(input_, column, encoding), output)
    try:
        with options.running(backend) as (runner, stdout):
            done = runner.run(labelling.run(backend, stdout, overwrite))
    except KeyboardInterrupt:
        fail("interrupted" + (". The same command resumes." if output else ""), 130)
    if done.num_failed:
        fail(f"{done.num_failed:,} of {done.num_rows:,} rows failed; each says why in its place", 1)
