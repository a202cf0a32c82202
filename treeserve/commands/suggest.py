from pathlib import Path
from typing import Annotated

import typer

from treeserve.calibration.dataset import SUGGESTED_COLUMN
from treeserve.calibration.split import DEFAULT_HELD_OUT
from treeserve.commands import options
from treeserve.files.table import FileError

MAX_ROWS = 2000


def suggest(
    schema: options.SchemaFile,
    data: options.DataFiles,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The rows to label.")
    ],
    num_rows: Annotated[
        int, typer.Option("--rows", "-n", min=1, max=MAX_ROWS, help="How many to choose.")
    ] = 100,
    column: options.Column = None,
    url: options.Url = None,
    embedder: options.EmbedderName = None,
    held_out: options.HeldOut = DEFAULT_HELD_OUT,
    encoding: options.Encoding = "utf-8",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
) -> None:
    """Choose the rows that are most worth labelling next. It runs only the embedder."""
    from treeserve.calibration.embedding import embed_rows
    from treeserve.calibration.suggestions import SuggestionFile, list_usable_rows, suggest_rows
    from treeserve.learning.names import list_name_texts

    options.check_output(output, schema, *data)
    if output.exists() and not overwrite:
        raise FileError(f"{output}: already exists. Choose another name, or give --overwrite.")
    request = options.read_request(schema, {"examples": None}, column, encoding)
    dataset = options.open_dataset(data, request, column, encoding)
    file, records = SuggestionFile(dataset, output), dataset.rows
    rows = list_usable_rows(dataset.fields, records, held_out)
    if all(records[n].labels.by_field for n in rows):
        raise FileError(f"{dataset.name}: has no text without a label")

    backend = options.choose_backend(url, None, None, None, embedder)
    texts, names = {n: records[n].text for n in rows}, list_name_texts(dataset.fields)
    with options.running(backend) as (runner, _):
        embedded = runner.run(embed_rows(backend, texts, names))
    file.write(chosen := suggest_rows(dataset.fields, records, embedded, num_rows))
    typer.echo(
        f"{output} has {len(chosen):,} rows, the most useful first. Write a label over each ?, and"
        f" keep the column {SUGGESTED_COLUMN}: it stops calibrate from holding these rows out."
    )
