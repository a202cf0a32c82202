from pathlib import Path
from typing import Annotated

import typer

from treeserve.calibration.options import DEFAULT_HELD_OUT, DEFAULT_SUGGESTIONS, MAX_SUGGESTIONS
from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.models import ModelFlags, reserving_stdout
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.files.output import already_exists


@with_flags
def suggest(
    schema: options.Schema,
    data: options.DataFiles,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The rows to label.")
    ],
    num_rows: Annotated[
        int, typer.Option("--rows", "-n", min=1, max=MAX_SUGGESTIONS, help="How many to choose.")
    ] = DEFAULT_SUGGESTIONS,
    *,
    rows: RowFlags,
    url: options.Url = None,
    embedder: options.EmbedderName = None,
    held_out: options.HeldOut = DEFAULT_HELD_OUT,
    escape_formulas: options.EscapesFormulas = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
) -> None:
    """Choose the rows that are most worth labelling next. It runs only the embedder."""
    from treeserve.calibration.rows.blanks import SuggestionFile
    from treeserve.calibration.rows.dataset import SUGGESTED_COLUMN
    from treeserve.calibration.study import Study
    from treeserve.calibration.suggesting import choose_rows

    keywords = {**rows.to_keywords(), "rows": num_rows, "held_out": held_out}
    with reserving_stdout(), ModelFlags(url=url, embedder=embedder).open_client() as client:
        study = Study(client, options.read_schema(schema), data, keywords)
        options.check_output(output, locate_schema(schema), *study.dataset.sources.paths)
        if output.exists() and not overwrite:
            raise already_exists(output)
        file = SuggestionFile(study.dataset, output, escape_formulas)
        chosen = choose_rows(study)
    file.write(chosen)
    typer.echo(
        f"{output} has {len(chosen):,} rows, the most useful first. Write a label over each ?, and"
        f" keep the column {SUGGESTED_COLUMN}: it stops calibrate from holding these rows out."
    )
