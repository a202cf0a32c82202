"""Splits CSV's lines into rows, and finds the way in which a file quotes its cells."""

import csv
import math
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import TypeAlias

from treeserve.files.header import TextRow
from treeserve.files.table import FileError

_ESCAPE_OR_BACKSLASH = re.compile(r'(\\["\\])|\\')


class Quoting(Enum):
    DOUBLED = auto()
    """A quote within a quoted cell is doubled, as spreadsheets write it."""
    ESCAPED = auto()
    """It follows a backslash, as Spark and MySQL write it."""
    NONE = auto()

    @property
    def escape(self) -> str | None:
        return "\\" if self == Quoting.ESCAPED else None


Split: TypeAlias = Callable[[Quoting], Iterator[TextRow]]


class QuoteError(FileError):
    pass


def choose_quoting(split: Split, width: int, *, may_be_unquoted: bool) -> Quoting:
    """The way that leaves the fewest rows of another width than the header's.

    Raises `QuoteError` if no way fits.
    """
    if not (num_misfits := _count_misfits(split(Quoting.DOUBLED), width)):
        return Quoting.DOUBLED
    if _count_misfits(split(Quoting.ESCAPED), width) < num_misfits:
        return Quoting.ESCAPED
    try:
        for _ in split(Quoting.DOUBLED):
            pass
    except QuoteError as error:
        # A piece of a row with one quote is the end of a cell of several lines.
        pieces = (row for row in split(Quoting.NONE) if len(row.cells) < width)
        if may_be_unquoted and not any(row.lines[0].count('"') % 2 for row in pieces):
            return Quoting.NONE
        if _count_misfits(split(Quoting.NONE), width):
            raise
        raise QuoteError(f"{error} If no cell is meant to be quoted, give --no-quotes.") from None
    return Quoting.DOUBLED


def check_swallowed_rows(rows: Iterator[TextRow], width: int) -> None:
    """Where quotes may be only text, two of them can enclose whole rows."""
    for row in rows:
        ends = row.lines[0], row.lines[-1]
        if len(row.lines) > 1 and all(line.count("\t") == width - 1 for line in ends):
            raise FileError(
                f"lines {row.number} to {row.end} could be one row with a quoted cell, or"
                f" {len(row.lines)} rows. Give --quotes for the one, or --no-quotes for the other."
            )


def split_lines(
    lines: Iterator[str], separator: str, quoting: Quoting, start: int = 1, *, strict: bool = True
) -> Iterator[TextRow]:
    """Leaves out empty rows. `start` is the first line's number."""
    taken: list[str] = []
    is_quoted, escape = quoting != Quoting.NONE, quoting.escape

    def take() -> Iterator[str]:
        for line in lines:
            # The reader would drop a backslash that escapes nothing, as in a path.
            taken.append(_ESCAPE_OR_BACKSLASH.sub(_keep_backslash, line) if escape else line)
            yield taken[-1]

    # Skipping spaces lets a quoted cell follow one.
    reader = csv.reader(
        take(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        escapechar=escape,
        skipinitialspace=is_quoted,
        strict=strict,
    )
    number = start
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield TextRow(cells, number, separator, tuple(taken))
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise QuoteError(
            f"line {number}: a quote is misplaced or never closed ({error})."
        ) from None


def restore_spaces(row: TextRow, quoting: Quoting) -> TextRow:
    """Those that `split_lines` skipped, unless they came before an opening quote."""
    has_spaces = any(line.startswith(" ") or f"{row.separator} " in line for line in row.lines)
    if quoting == Quoting.NONE or not has_spaces:
        return row
    spaced = next(csv.reader(row.lines, delimiter=row.separator, escapechar=quoting.escape))
    if len(spaced) != len(row.cells) or spaced == row.cells:
        return row
    pairs = zip(spaced, row.cells, strict=True)
    return row._replace(cells=[own if own.lstrip(" ") == cell else cell for own, cell in pairs])


def _count_misfits(rows: Iterator[TextRow], width: int) -> float:
    try:
        return sum(len(row.cells) != width for row in rows)
    except QuoteError:
        return math.inf


def _keep_backslash(match: re.Match[str]) -> str:
    return match[1] or "\\\\"
