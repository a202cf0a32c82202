from pathlib import Path
from typing import Annotated

import typer

from treeserve.commands import options
from treeserve.files.source import Source
from treeserve.terminal import fail, warn

DEFAULT_MAX_ERROR = 0.05


def evaluate(
    schema: options.Schema,
    labelled: Annotated[
        Path,
        options.file_argument("LABELLED", "With each field's labels in the column of its name."),
    ],
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the figures here.")
    ] = None,
    html_path: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write a report with plots here.")
    ] = None,
    column: options.Column = None,
    url: options.Url = None,
    model: options.Model = None,
    engine_args: options.EngineArgs = None,
    instructions: options.Instructions = "",
    layout: options.Layout = "catalogue",
    truncate: options.Truncate = None,
    permutations: options.Permutations = 1,
    calibration: options.Calibration = None,
    coverage: options.Coverage = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            min=1e-6, max=0.999, help="By default 0.05. With a profile, its abstentions are tested."
        ),
    ] = None,
    confidence: options.Confidence = 0.95,
    error_scope: options.ErrorScope = "field",
    cascade: options.Cascade = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Measure accuracy, calibration and the share of rows that can be automated."""
    from treeserve.calibration import figures, report
    from treeserve.calibration.study import Study

    options.check_output(json_path, schema, labelled, calibration, html_path)
    options.check_output(html_path, schema, labelled, calibration)
    request = options.read_request(
        schema,
        calibration,
        instructions=instructions,
        layout=layout,
        truncate=truncate,
        permutations=permutations,
        coverage=coverage,
        max_error=max_error if calibration else None,
        confidence=confidence,
        error_scope=error_scope,
        cascade=cascade,
    )
    source = Source.open(labelled, column, encoding)
    backend = options.choose_backend(url, model, engine_args)
    if calibration and request["calibration"]["data_digest"] == source.digest():
        warn("the profile was made from this file, so these figures flatter it")
    study = Study(request, source, backend)
    with options.running(backend) as (runner, _):
        marks = runner.run(study.mark())

    evaluation = figures.evaluate(marks, max_error or DEFAULT_MAX_ERROR, confidence)
    if json_path:
        json_path.write_text(evaluation.model_dump_json(indent=2), "utf-8")
    if html_path:
        html_path.write_text(report.write_page(evaluation, labelled.name), "utf-8", "replace")
    report.print_evaluation(evaluation)
    if study.num_failed:
        fail(f"{study.num_failed:,} of {source.num_rows:,} rows failed, and are left out", 1)
