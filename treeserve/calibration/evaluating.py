"""`evaluate`: answers a study's labelled rows, and reports how the answers did."""

from pathlib import Path
from statistics import fmean

from treeserve.calibration.answering import Answerer
from treeserve.calibration.marks import mark_rows
from treeserve.calibration.options import DEFAULT_MAX_ERROR
from treeserve.calibration.report.measuring import list_wrong_answers, measure
from treeserve.calibration.report.report import Report
from treeserve.calibration.rows.dataset import Dataset
from treeserve.calibration.study import Study
from treeserve.files.table import FileError
from treeserve_client.wire.errors import quote_first


def make_report(study: Study) -> Report:
    dataset, answerer = study.dataset, Answerer(study)
    rows = _choose_rows(dataset)
    _warn_of_bias(study, rows)
    results = study.client.call(answerer.answer, rows)

    answers = {n: result.fields for n, result in results.items()}
    marks = mark_rows(dataset.fields, answers, dataset.rows, answers)
    max_error = study.settings.max_error or DEFAULT_MAX_ERROR
    report = Report.of(measure(marks, max_error, study.task.confidence), Path(dataset.name).name)
    report.model, report.warnings = answerer.model, study.warnings
    report.failed_rows, report.example_rows = len(study.failed), dataset.num_examples
    report.unlabelled_rows = dataset.num_rows - dataset.num_examples - len(rows)
    report.wrong = list_wrong_answers(marks, dataset.rows)
    if study.task.is_cascade and results:
        report.escalated = fmean(result.answered_by == "target" for result in results.values())
    return report


def _choose_rows(dataset: Dataset) -> set[int]:
    """A broken row may have had labels, so it is among them, and fails."""
    labelled = {n for n, record in dataset.rows.items() if record.labels.by_field}
    if not labelled:
        names = quote_first([field.name for field in dataset.fields])
        raise FileError(f"{dataset.name}: has no labels in a column named {names}")
    return labelled | {n for n, record in dataset.rows.items() if record.is_broken}


def _warn_of_bias(study: Study, rows: set[int]) -> None:
    dataset, profile = study.dataset, study.task.calibration
    if profile and set(dataset.sources.digest().split()) & set(profile.data_digest.split()):
        study.warn("the profile was made from these rows, so the figures flatter it")
    if any(dataset.rows[n].is_suggested for n in rows):
        study.warn("suggested rows are no random sample, so new rows will give other figures")
