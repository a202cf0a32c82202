"""The rows of one or more files or tables, with whatever labels they have."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from decision.calibration.compatibility import digest_json
from decision.schema.field import Field, list_variables
from treeserve.calibration.rows.labels import Labels, read_labels
from treeserve.files.source import Source, Sources, blaming
from treeserve.files.table import FileError, Row
from treeserve.files.writing import FORMULA_START
from treeserve_client.cutting import ContextOrError
from treeserve_client.tables.cells import is_same_name
from treeserve_client.wire.contexts import list_pieces
from treeserve_client.wire.errors import DecisionError, InvalidRequestError

SUGGESTED_COLUMN = "treeserve_suggested"
"""Marks the rows that `suggest` chose, which are no random sample."""
# Every probability is held in memory.
MAX_PROBABILITIES = 10_000_000
_UNMARKED = ("", "false", "no", "0", "0.0", "none", "nan", "<na>")
_ESCAPE = re.compile(f"^'|'(?={FORMULA_START})")


class ContextDigest(NamedTuple):
    """Stands for a context that is no plain text, as all with images would not fit in memory."""

    digest: str
    caption: str
    has_images: bool

    def __str__(self) -> str:
        return self.caption


RowText: TypeAlias = str | ContextDigest | DecisionError


class Record(NamedTuple):
    place: str
    """The line or row in words, with its file if there are several."""
    line: int
    text: RowText
    labels: Labels
    is_suggested: bool = False
    is_broken: bool = False
    """Its cells could not be read, so nobody knows whether it has labels."""


class Dataset:
    """Making one checks the labels, and needs no model. Raises `FileError`."""

    def __init__(
        self, sources: Sources, fields: Sequence[Field], examples: Iterable[str] = ()
    ) -> None:
        self.sources, self.fields = sources, fields
        self.name, self.num_rows = sources.name, sources.num_rows
        num_values = sum(len(variable.texts) for variable in list_variables(fields))
        if self.num_rows > (limit := MAX_PROBABILITIES // max(num_values, 100)):
            raise FileError(
                f"{self.name}: has {self.num_rows:,} rows; this schema's limit is {limit:,}."
                " Read fewer with --limit."
            )
        records = _drop_repeats([list(self._read_records(source)) for source in sources.each])
        shown = set(map(identify, examples))
        self.rows = dict(enumerate(r for r in records if identify(r.text) not in shown))
        """By a number of their own. Examples are left out, as the model can read their answers."""
        self.num_examples = len(records) - len(self.rows)
        if self.num_examples and not self.rows:
            raise FileError(
                f"{self.name}: has only rows that are examples, so it would measure nothing"
            )
        self.has_images = any(
            isinstance(r.text, ContextDigest) and r.text.has_images for r in records
        )

    def find_rows(self, numbers: Iterable[int]) -> Iterator[tuple[int, Source, Row]]:
        """Reads them again, in the files' order."""
        wanted = {self.rows[number].place: number for number in numbers}
        for source, row in self.sources.read_rows():
            if (number := wanted.pop(self.sources.locate(source, row), None)) is not None:
                yield number, source, row

    def read_contexts(self, numbers: Iterable[int]) -> Iterator[tuple[int, ContextOrError]]:
        """Those that are no plain text come last, each read when it is asked for."""
        with_images = []
        for number in numbers:
            if isinstance(text := self.rows[number].text, ContextDigest):
                with_images.append(number)
            else:
                yield number, text
        for number, source, row in self.find_rows(with_images) if with_images else ():
            is_same = shrink(context := source.read_context(row)) == self.rows[number].text
            yield number, context if is_same else InvalidRequestError("it has changed")

    def _read_records(self, source: Source) -> Iterator[Record]:
        marks = [name for name in source.table.columns if is_same_name(name, SUGGESTED_COLUMN)]

        def is_suggested(row: Row) -> bool:
            cells = (str(row.cells.get(name)) for name in marks)
            return any(cell.strip().lower() not in _UNMARKED for cell in cells)

        with blaming(source.file.name):
            labels = read_labels(source, self.fields)
        for row, own in zip(source.read_rows(), labels, strict=True):
            place, text = self.sources.locate(source, row), shrink(source.read_context(row))
            yield Record(
                place, row.number, text, own, is_suggested(row), is_broken=bool(row.problem)
            )


def identify(text: RowText) -> object:
    """Equal for two copies of a text, even if one was written out for a spreadsheet."""
    return _ESCAPE.sub("", text.strip()).strip() if isinstance(text, str) else text


def shrink(context: ContextOrError) -> RowText:
    """What is kept of a context, and what its scores are cached by."""
    if isinstance(context, str | DecisionError):
        return context
    pieces = list_pieces(context)
    caption = "".join(own if isinstance(own, str) else "[image]" for own in pieces)
    return ContextDigest(digest_json(context), caption, not all(isinstance(p, str) for p in pieces))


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
