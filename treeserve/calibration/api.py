"""What users call. The work is imported late, as SciPy and scikit-learn are slow to load."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from treeserve.calibration.options import (
    DEFAULT_SUGGESTIONS,
    CalibrateOptions,
    EvaluateOptions,
    SuggestOptions,
    check_names,
)
from treeserve.calibration.report.report import Report
from treeserve.files.table import FileError
from treeserve_client.client import AsyncClient, Client
from treeserve_client.schemas import Schema
from treeserve_client.wire.errors import InvalidRequestError, quote, quote_first
from treeserve_client.wire.profile import Profile

if TYPE_CHECKING:
    from treeserve.calibration.study import Study

# Only after the words with which an error gives advice, as it may also quote users' text.
_ADVISED_FLAG = re.compile(r"\b(with|[Gg]ive|as|or|out) --([a-z-]+)")
_SWITCHES = {"quotes": "quotes=True", "no-quotes": "quotes=False"}


def calibrate(
    client: Client | AsyncClient, schema: Schema, table: object, **options: Unpack[CalibrateOptions]
) -> Profile:
    """Makes a profile, which corrects the probabilities and, from labels, backs guarantees.

    `table` is a pandas, polars or Arrow table, a path, or a list of those. Each field's labels are
    in the column of its name. The options are the command's. `embedder=False` does without the
    embedder, and `verbose=True` prints what was fitted and how well it does.

    Rows that fail are left out, with a warning to the logger `treeserve`. Bad input raises
    `InvalidRequestError`.
    """
    from treeserve.calibration.calibrating import make_profile

    check_names(options, CalibrateOptions)
    with _open_study(client, schema, table, options) as study:
        _warn_of_missing_labels(study)
        profile, summary = make_profile(study)
    if study.settings.verbose:
        print(summary.write())
    return profile


def evaluate(
    client: Client | AsyncClient, schema: Schema, table: object, **options: Unpack[EvaluateOptions]
) -> Report:
    """Measures accuracy, calibration and the share of labelled rows that can be automated.

    It takes tables as `calibrate` does. With `calibration`, it measures that profile, and any
    guarantee or cascade. Without, `max_error` only sets the error for the automatable share.
    """
    from treeserve.calibration.evaluating import make_report

    check_names(options, EvaluateOptions)
    with _open_study(client, schema, table, options) as study:
        return make_report(study)


def suggest(
    client: Client | AsyncClient,
    schema: Schema,
    table: object,
    rows: int = DEFAULT_SUGGESTIONS,
    **options: Unpack[SuggestOptions],
) -> Any:
    """Chooses the rows that are most worth labelling next. It runs only the embedder.

    They come as the table's own kind with its index, or as Arrow for a path, the most useful
    first. Write a label over each `?`, and keep the column `treeserve_suggested`: it stops
    `calibrate` from holding these rows out.
    """
    from treeserve.calibration.rows.blanks import take_rows
    from treeserve.calibration.suggesting import choose_rows

    check_names(options, SuggestOptions)
    with _open_study(client, schema, table, {**options, "rows": rows}) as study:
        return take_rows(study.dataset, choose_rows(study))


@contextmanager
def _open_study(
    client: Client | AsyncClient, schema: Schema, table: object, options: Mapping[str, Any]
) -> Iterator["Study"]:
    from treeserve.calibration.study import Study

    with ExitStack() as resources:
        if isinstance(client, AsyncClient):
            client = resources.enter_context(client.open_blocking())
        if not isinstance(client, Client):
            raise TypeError(f"the first argument must be a client, but is {quote(client)}")
        try:
            yield Study(client, schema, table, options)
        except FileError as error:
            raise InvalidRequestError(_ADVISED_FLAG.sub(_as_keyword, str(error))) from None


def _warn_of_missing_labels(study: "Study") -> None:
    """That is allowed, but it may well be a misnamed column. The command's summary says so too."""
    labelled = {name for row in study.dataset.rows.values() for name in row.labels.by_field}
    if missing := [field.name for field in study.dataset.fields if field.name not in labelled]:
        study.warn(f"calibrating without labels for {quote_first(missing)}: no such column has any")


def _as_keyword(advice: re.Match[str]) -> str:
    word, flag = advice.groups()
    return f"{word} {_SWITCHES.get(flag, flag.replace('-', '_') + '=')}"
