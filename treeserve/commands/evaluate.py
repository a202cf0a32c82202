from pathlib import Path
from typing import Annotated, Unpack

import typer

from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.models import ModelFlags, reserving_stdout
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.commands.terminal import fail_if_rows_failed
from treeserve_client.options import ProfileOptions
from treeserve_client.replacing import replacing


@with_flags
def evaluate(
    schema: options.Schema,
    labelled: Annotated[
        list[Path],
        options.rows_argument("LABELLED", "With each field's labels in the column of its name."),
    ],
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the figures here.")
    ] = None,
    html_path: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write a report with plots here.")
    ] = None,
    *,
    rows: RowFlags,
    models: ModelFlags,
    cache: options.UsesCache = True,
    **keys: Unpack[ProfileOptions],
) -> None:
    """Measure accuracy, calibration and the share of rows that can be automated.

    Without a profile, --max-error only sets the error for that share. By default it is 0.05.
    """
    from treeserve.calibration.evaluating import make_report
    from treeserve.calibration.study import Study

    keywords = {**rows.to_keywords(), **keys, "model": models.adapter, "cache": cache}
    with reserving_stdout(), models.open_client() as client:
        study = Study(client, options.read_schema(schema), labelled, keywords)
        paths = study.dataset.sources.paths
        inputs = locate_schema(schema), *paths, keys["calibration"], keys["examples"]
        options.check_output(json_path, *inputs, html_path)
        options.check_output(html_path, *inputs)
        report = make_report(study)
    for path, write in [(json_path, report.to_json), (html_path, report.to_html)]:
        if path:
            with replacing(path) as file:
                file.write(write().encode())
    typer.echo(report)
    fail_if_rows_failed(report.failed_rows, study.dataset.num_rows)
