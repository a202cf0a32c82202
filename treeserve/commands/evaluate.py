from pathlib import Path
from typing import Annotated, Unpack

import typer

from treeserve.commands import options
from treeserve.commands.flags import with_request_flags
from treeserve.files.source import Source
from treeserve.options import ProfileOptions
from treeserve.terminal import fail, warn

DEFAULT_MAX_ERROR = 0.05


@with_request_flags
def evaluate(
    schema: options.SchemaFile,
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
    model: options.ModelName = None,
    engine_args: options.EngineArgs = None,
    device: options.DeviceName = None,
    encoding: options.Encoding = "utf-8",
    **keys: Unpack[ProfileOptions],
) -> None:
    """Measure accuracy, calibration and the share of rows that can be automated.

    Without a profile, --max-error only sets the error for that share. By default it is 0.05.
    """
    from treeserve.calibration import figures, report
    from treeserve.calibration.study import Study

    calibration, max_error = keys["calibration"], keys["max_error"]
    if max_error is not None and not 1e-6 <= max_error <= 0.999:
        raise typer.BadParameter("must be from 0.000001 to 0.999", param_hint="--max-error")
    inputs = schema, labelled, calibration, keys["examples"]
    options.check_output(json_path, *inputs, html_path)
    options.check_output(html_path, *inputs)
    wanted = keys if calibration else {**keys, "max_error": None}
    request = options.read_request(schema, wanted, column, encoding)
    source = Source.open(labelled, column, encoding)
    backend = options.choose_backend(url, model, engine_args, device)
    if calibration and request["calibration"]["data_digest"] == source.digest():
        warn("the profile was made from this file, so these figures flatter it")
    study = Study(request, source, backend)
    with options.running(backend) as (runner, _):
        marks = runner.run(study.mark())

    evaluation = figures.evaluate(marks, max_error or DEFAULT_MAX_ERROR, keys["confidence"])
    evaluation.model, evaluation.failed_rows = study.model, study.num_failed
    evaluation.unlabelled_rows = sum(not study.labels[n].by_field for n in study.rows)
    evaluation.example_rows = study.num_examples
    if json_path:
        json_path.write_text(evaluation.model_dump_json(indent=2), "utf-8")
    if html_path:
        html_path.write_text(report.write_page(evaluation, labelled.name), "utf-8", "replace")
    report.print_evaluation(evaluation)
    if study.num_failed:
        fail(f"{study.num_failed:,} of {source.num_rows:,} rows failed, and are left out", 1)
