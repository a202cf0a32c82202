import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Unpack

import typer

from treeserve.calibration.options import sort_options
from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.labelling import Labelling
from treeserve.commands.models import ModelFlags, reserving_stdout
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.commands.terminal import fail
from treeserve.commands.worker import answer_lines
from treeserve.files.source import Sources
from treeserve_client.options import DecideOptions

_WORKER_OPTIONS = {"worker", *(field.name for field in fields(ModelFlags))}


@with_flags
def decide(
    context: typer.Context,
    schema: Annotated[str | None, options.schema_argument()] = None,
    input_: Annotated[
        list[Path] | None,
        options.rows_argument("INPUT", "Files, folders, or - for standard input."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Resumed if it is unfinished."),
    ] = None,
    *,
    rows: RowFlags,
    models: ModelFlags,
    probabilities: Annotated[
        bool,
        typer.Option(
            "--probabilities",
            help="Also write distributions and expected values.",
            rich_help_panel="Output",
        ),
    ] = False,
    escape_formulas: options.EscapesFormulas = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output, once the new one is whole.")
    ] = False,
    worker: Annotated[
        bool, typer.Option("--worker", help="Answer a JSON request a line on standard input.")
    ] = False,
    **keys: Unpack[DecideOptions],
) -> None:
    """Label each row of a table. Exits with 1 if any row failed."""
    if worker:
        given = {
            p.name
            for p in context.command.params
            if context.params.get(str(p.name)) not in (None, (), [], p.default)
        }
        if given - _WORKER_OPTIONS:
            raise typer.BadParameter("--worker takes the schema and its options from each line")
        with reserving_stdout() as stdout, models.open_client() as client:
            answer_lines(client, models.adapter, sys.stdin.buffer, stdout)
        return
    if not (schema and input_):
        raise typer.BadParameter("give SCHEMA and INPUT, or --worker")
    reading, _ = sort_options(rows.to_keywords())
    task = options.read_request(schema, keys, reading, models.adapter)
    options.check_output(output, locate_schema(schema), keys["examples"], keys["calibration"])
    labelling = Labelling(
        task,
        Sources(input_, replace(reading, context=reading.context.for_task(task))),
        output,
        probabilities=probabilities,
        escapes_formulas=escape_formulas,
    )
    try:
        with reserving_stdout() as stdout, models.open_client() as client:
            done = labelling.run(client, stdout, overwrite)
    except KeyboardInterrupt:
        fail("interrupted" + (". The same command resumes." if output else ""), 130)
    if done.num_failed:
        fail(f"{done.num_failed:,} of {done.num_rows:,} rows failed; each says why in its place", 1)
