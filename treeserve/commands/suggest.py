from pathlib import Path
from typing import Annotated

import typer

from decision.embedding import cut_for_embedder
from treeserve.calibration.dataset import SUGGESTED_COLUMN
from treeserve.calibration.split import DEFAULT_HELD_OUT
from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.models import ModelFlags
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.files.output import already_exists
from treeserve.files.source import Sources
from treeserve.files.table import FileError

MAX_ROWS = 2000


@with_flags
def suggest(
    schema: options.Schema,
    data: options.DataFiles,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The rows to label.")
    ],
    num_rows: Annotated[
        int, typer.Option("--rows", "-n", min=1, max=MAX_ROWS, help="How many to choose.")
    ] = 100,
    *,
    rows: RowFlags,
    url: options.Url = None,
    embedder: options.EmbedderName = None,
    held_out: options.HeldOut = DEFAULT_HELD_OUT,
    escape_formulas: options.EscapesFormulas = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
) -> None:
    """Choose the rows that are most worth labelling next. It runs only the embedder."""
    from treeserve.calibration.embedding import NO_IMAGES, embed_rows
    from treeserve.calibration.suggestions import SuggestionFile, list_usable_rows, suggest_rows
    from treeserve.learning.names import list_name_texts

    reading = rows.to_options()
    request = options.read_request(schema, {"examples": None}, reading)
    sources = Sources(data, reading)
    options.check_output(output, locate_schema(schema), *sources.paths)
    if output.exists() and not overwrite:
        raise already_exists(output)
    if rows.image_column or (dataset := options.open_dataset(sources, request)).has_images:
        raise FileError(f"{sources.name}: suggest runs only the embedder, and {NO_IMAGES}")
    file, records = SuggestionFile(dataset, output, escape_formulas), dataset.rows
    usable = list_usable_rows(dataset.fields, records, held_out)
    if all(records[n].labels.by_field for n in usable):
        raise FileError(f"{dataset.name}: has no text without a label")

    backend = ModelFlags(url=url, embedder=embedder).choose_backend()
    texts = {n: cut_for_embedder(str(records[n].text), "ends") for n in usable}
    names = list_name_texts(dataset.fields)
    with options.running(backend) as (runner, _):
        embedded = runner.run(embed_rows(backend, texts, names))
    file.write(chosen := suggest_rows(dataset.fields, records, embedded, num_rows))
    typer.echo(
        f"{output} has {len(chosen):,} rows, the most useful first. Write a label over each ?, and"
        f" keep the column {SUGGESTED_COLUMN}: it stops calibrate from holding these rows out."
    )
