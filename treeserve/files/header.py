"""Finds the header of CSV or of a sheet: the row near the top that names a wanted column."""

from collections.abc import Sequence
from typing import NamedTuple

from treeserve.cells import find_column, is_same_name
from treeserve.files.table import FileError
from treewire.errors import quote

MAX_HEAD_ROWS = 20


class TextRow(NamedTuple):
    cells: list[str]
    number: int
    separator: str = ""
    """Empty in a sheet."""
    lines: Sequence[str] = ()
    """As they stand in the file."""

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def __str__(self) -> str:
        if self.separator:
            return f"line {self.number} split at {self.separator!r}"
        return f"row {self.number}"


def choose_header(head: list[TextRow], column: str) -> TextRow | None:
    matches = [row for row in head if any(is_same_name(cell, column) for cell in row.cells)]
    if not matches:
        return None
    first, fullest = matches[0], max(matches, key=lambda row: row.num_filled)
    # A title may be the column's name. Then it stands alone, above rows of one width.
    widths = {len(row.cells) for row in head if row.number > first.number}
    if fullest is not first and (first.num_filled > 1 or len(widths) > 1 or fullest is head[-1]):
        raise two_headers(first, fullest)
    return fullest


def guess_names(rows: list[TextRow]) -> list[str]:
    """For a message, where no row names the wanted column."""
    return max(rows, key=lambda row: row.num_filled).cells if rows else []


def two_headers(first: TextRow, second: TextRow) -> FileError:
    return FileError(
        f"{first} and {second} could each be the header. Give the column another name."
    )


def name_columns(names: list[str], wanted: list[str]) -> list[str]:
    """A name may repeat unless it is wanted. Its copies get a number."""
    for name in wanted:
        if names.count(own := find_column(names, name)) > 1:
            raise FileError(f"has several columns named {quote(own)}")
    distinct: dict[str, None] = {}
    for name in names:
        own = name
        while own in distinct or (own != name and own in names):
            own = f"{own}_{len(distinct) + 1}"
        distinct[own] = None
    return list(distinct)
