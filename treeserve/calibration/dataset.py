"""The rows of one or more files, with whatever labels they have."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from decision.schema.field import Field, list_variables
from treeserve.calibration.labels import Labels, read_labels
from treeserve.files.source import Source, blaming
from treeserve.files.table import FileError, Row, is_same_name
from treeserve_client.batches import ContextOrError

SUGGESTED_COLUMN = "treeserve_suggested"
"""Marks the rows that `treeserve suggest` chose, which are no random sample."""
# Every probability is held in memory.
MAX_PROBABILITIES = 10_000_000
_UNMARKED = ("", "false", "no", "0", "none")


class Record(NamedTuple):
    path: Path
    line: int
    text: ContextOrError
    labels: Labels
    is_suggested: bool = False


class Dataset:
    """Making one checks the labels, and needs no model. Raises `FileError`."""

    def __init__(
        self, sources: Sequence[Source], fields: Sequence[Field], examples: Iterable[str] = ()
    ) -> None:
        self.sources, self.fields = sources, fields
        self.name = " and ".join(str(source.path) for source in sources)
        self.num_rows = num_rows = sum(source.num_rows for source in sources)
        num_values = sum(len(variable.texts) for variable in list_variables(fields))
        with blaming(self.name):
            if num_rows > (limit := MAX_PROBABILITIES // max(num_values, 100)):
                raise FileError(f"has {num_rows:,} rows; this schema's limit is {limit:,}")
        records = _drop_repeats([list(_read_records(source, fields)) for source in sources])
        shown = set(map(identify, examples))
        self.rows = dict(enumerate(r for r in records if identify(r.text) not in shown))
        """By a number of their own. Examples are left out, as the model can read their answers."""
        self.num_examples = len(records) - len(self.rows)
        if self.num_examples and not self.rows:
            raise FileError(
                f"{self.name}: has only rows that are examples, so it would measure nothing"
            )

    def locate(self, number: int) -> str:
        record = self.rows[number]
        return f"line {record.line}" + (f" of {record.path}" if len(self.sources) > 1 else "")

    def digest(self) -> str:
        return " ".join(source.digest() for source in self.sources)


def identify(text: ContextOrError) -> object:
    """Equal for two copies of a text, even if one was written out for a spreadsheet."""
    return text.strip().removeprefix("'") if isinstance(text, str) else text


def _read_records(source: Source, fields: Sequence[Field]) -> Iterator[Record]:
    marks = [name for name in source.table.columns if is_same_name(name, SUGGESTED_COLUMN)]

    def is_suggested(row: Row) -> bool:
        return any(str(row.cells.get(name)).strip().lower() not in _UNMARKED for name in marks)

    with blaming(source.path):
        labels = read_labels(source.table, fields)
    for (row, text), own in zip(source.read_texts(), labels, strict=True):
        yield Record(source.path, row.line, text, own, is_suggested(row))


def _drop_repeats(files: list[list[Record]]) -> list[Record]:
    """A text that has labels counts only where it first has them, as a pool still holds it.

    Within one file, a labelled text may come again: that is how often it occurs.
    """
    first_file: dict[object, int] = {}
    for number, records in enumerate(files):
        for record in filter(lambda record: record.labels.by_field, records):
            first_file.setdefault(identify(record.text), number)
    marked = {identify(r.text) for records in files for r in records if r.is_suggested}
    return [
        record._replace(is_suggested=key in marked)
        for number, records in enumerate(files)
        for record in records
        if (key := identify(record.text)) not in first_file
        or (first_file[key] == number and record.labels.by_field)
    ]
