from pathlib import Path
from statistics import fmean
from typing import Annotated, Unpack

import typer

from treeserve.calibration.dataset import Dataset
from treeserve.commands import options
from treeserve.commands.flags import with_flags
from treeserve.commands.models import ModelFlags
from treeserve.commands.rows import RowFlags
from treeserve.commands.schemas import locate_schema
from treeserve.files.source import Sources
from treeserve.files.table import FileError
from treeserve.terminal import fail, recording_warnings, warn
from treeserve_client.options import ProfileOptions
from treeserve_client.replacing import replacing
from treeserve_client.wire.errors import quote_first
from treeserve_client.wire.profile import Profile

DEFAULT_MAX_ERROR = 0.05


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
    from treeserve.calibration import figures, report
    from treeserve.calibration.cache import ScoreCache
    from treeserve.calibration.marks import mark_rows
    from treeserve.calibration.study import Study

    calibration, max_error = keys["calibration"], keys["max_error"]
    if max_error is not None and not 1e-6 <= max_error <= 0.999:
        raise typer.BadParameter("must be from 0.000001 to 0.999", param_hint="--max-error")
    reading, wanted = rows.to_options(), keys if calibration else {**keys, "max_error": None}
    request = options.read_request(schema, wanted, reading, models.adapter)
    sources = Sources(labelled, reading)
    inputs = locate_schema(schema), *sources.paths, calibration, keys["examples"]
    options.check_output(json_path, *inputs, html_path)
    options.check_output(html_path, *inputs)
    dataset = options.open_dataset(sources, request)
    profile = options.find_profile(request)
    backend = models.choose_backend(profile)
    numbers = _choose_rows(dataset)
    study = Study(request, dataset, backend, ScoreCache.open_default(cache))
    with recording_warnings() as warnings, options.running(backend) as (runner, _):
        _warn_of_bias(dataset, numbers, profile)
        answers = runner.run(study.answer(numbers))

    marks = mark_rows(dataset.fields, answers, dataset.rows, answers)
    evaluation = figures.evaluate(marks, max_error or DEFAULT_MAX_ERROR, keys["confidence"])
    evaluation.model, evaluation.failed_rows = study.model, len(study.failed)
    evaluation.warnings, evaluation.example_rows = warnings, dataset.num_examples
    evaluation.unlabelled_rows = dataset.num_rows - dataset.num_examples - len(numbers)
    evaluation.wrong = figures.list_wrong_answers(marks, dataset.rows)
    if keys["cascade"] and answers:
        evaluation.escalated = fmean(role == "target" for role in study.answered_by.values())
    if json_path:
        with replacing(json_path) as file:
            file.write(evaluation.model_dump_json(indent=2).encode())
    if html_path:
        page = report.write_page(evaluation, Path(dataset.name).name)
        with replacing(html_path) as file:
            file.write(page.encode(errors="replace"))
    report.print_evaluation(evaluation)
    if study.failed:
        fail(f"{len(study.failed):,} of {dataset.num_rows:,} rows failed, and are left out", 1)


def _choose_rows(dataset: Dataset) -> set[int]:
    """A broken row may have had labels, so it is among them, and fails."""
    labelled = {n for n, record in dataset.rows.items() if record.labels.by_field}
    if not labelled:
        names = quote_first([field.name for field in dataset.fields])
        raise FileError(f"{dataset.name}: has no labels in a column named {names}")
    return labelled | {n for n, record in dataset.rows.items() if record.is_broken}


def _warn_of_bias(dataset: Dataset, numbers: set[int], profile: Profile | None) -> None:
    if profile and set(dataset.sources.digest().split()) & set(profile.data_digest.split()):
        warn("the profile was made from this file, so these figures flatter it")
    if any(dataset.rows[n].is_suggested for n in numbers):
        warn("suggested rows are no random sample, so new rows will give other figures")
