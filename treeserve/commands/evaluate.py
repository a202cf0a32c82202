from pathlib import Path
from statistics import fmean
from typing import Annotated, Unpack

import typer

from treeserve.commands import options
from treeserve.commands.flags import with_request_flags
from treeserve.files.table import FileError
from treeserve.terminal import fail, warn
from treeserve_client.options import ProfileOptions
from treewire.errors import quote_first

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
    embedder: options.EmbedderName = None,
    cache: options.UsesCache = True,
    encoding: options.Encoding = "utf-8",
    **keys: Unpack[ProfileOptions],
) -> None:
    """Measure accuracy, calibration and the share of rows that can be automated.

    Without a profile, --max-error only sets the error for that share. By default it is 0.05.
    """
    from treeserve.calibration import figures, report
    from treeserve.calibration.cache import ScoreCache
    from treeserve.calibration.marks import mark_rows
    from treeserve.calibration.study import Study

    calibration, max_error = keys["calibration"], keys["max_error"]
    if max_error is not None and not 1e-6 <= max_error <= 0.999:
        raise typer.BadParameter("must be from 0.000001 to 0.999", param_hint="--max-error")
    inputs = schema, labelled, calibration, keys["examples"]
    options.check_output(json_path, *inputs, html_path)
    options.check_output(html_path, *inputs)
    wanted = keys if calibration else {**keys, "max_error": None}
    request = options.read_request(schema, wanted, column, encoding)
    dataset = options.open_dataset([labelled], request, column, encoding)
    profile = options.find_profile(request)
    backend = options.choose_backend(url, model, engine_args, device, embedder, profile)
    if profile and dataset.digest() in profile.data_digest.split():
        warn("the profile was made from this file, so these figures flatter it")
    if not (rows := {n for n, record in dataset.rows.items() if record.labels.by_field}):
        names = quote_first([field.name for field in dataset.fields])
        raise FileError(f"{labelled}: has no labels in a column named {names}")
    if any(dataset.rows[n].is_suggested for n in rows):
        warn("suggested rows are no random sample, so new rows will give other figures")
    study = Study(request, dataset, backend, ScoreCache.open_default(cache))
    with options.running(backend) as (runner, _):
        answers = runner.run(study.answer(rows))

    marks = mark_rows(dataset.fields, answers, dataset.rows, answers)
    evaluation = figures.evaluate(marks, max_error or DEFAULT_MAX_ERROR, keys["confidence"])
    evaluation.model, evaluation.failed_rows = study.model, len(study.failed)
    evaluation.example_rows = dataset.num_examples
    evaluation.unlabelled_rows = dataset.num_rows - dataset.num_examples - len(rows)
    evaluation.wrong = figures.list_wrong_answers(marks, dataset.rows)
    if keys["cascade"] and answers:
        evaluation.escalated = fmean(role == "target" for role in study.answered_by.values())
    if json_path:
        json_path.write_text(evaluation.model_dump_json(indent=2), "utf-8")
    if html_path:
        html_path.write_text(report.write_page(evaluation, labelled.name), "utf-8", "replace")
    report.print_evaluation(evaluation)
    if study.failed:
        fail(f"{len(study.failed):,} of {dataset.num_rows:,} rows failed, and are left out", 1)
