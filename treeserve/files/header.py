"""Finds the header of CSV or of a sheet: it names a wanted column, and only titles are above it."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from treeserve.files.table import FileError
from treeserve_client.tables.cells import MissingColumnError, is_same_name

MAX_HEAD_ROWS = 20


class TextRow(NamedTuple):
    cells: list[str]
    number: int
    separator: str = ""
    """Empty in a sheet."""
    lines: Sequence[str] = ()
    """As they stand in the file."""
    subheaders: Sequence["TextRow"] = ()
    """The rows below a header that describe its columns."""

    @property
    def place(self) -> str:
        return f"{'line' if self.separator else 'row'} {self.number}"

    @property
    def end(self) -> int:
        """The number of its last line or row."""
        last = self.subheaders[-1] if self.subheaders else self
        return last.number + max(0, len(last.lines) - 1)

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator."""
        return "".join(self.lines).count(f"{self.separator} ") >= max(1, len(self.cells) - 1)

    @property
    def ends_quoted(self) -> bool:
        """Whether a quote closes its last cell."""
        return self.lines[-1].rstrip("\r\n").endswith('"') and not self.cells[-1].endswith('"')

    def names(self, column: str) -> bool:
        return any(is_same_name(cell, column) for cell in self.cells)


def choose_header(head: list[TextRow], column: str) -> TextRow | None:
    """None if `column` is only a value, under a row that could be the header.

    A row that spans the table is never dropped as a title, so a table of one column has none.
    With an empty row directly above the header, any row with fewer cells is a title.
    """
    if not (header := _find_name(head, column)):
        return None
    index = head.index(header)
    above, below = head[:index], head[index + 1 :]
    is_set_apart = bool(above and below) and _is_set_apart(header, above[-1], below[0])
    for row in above:
        is_preamble = is_set_apart and row.num_filled < header.num_filled
        is_rival = not (is_preamble or _is_title(row, header, below or above[1:]))
        # A title may be the column's name, but then it stands alone.
        if row.names(column) and (is_rival or row.num_filled > 1 or not below):
            raise FileError(
                f"{row.place} and {header.place} could each be the header. Give the column another"
                " name."
            )
        if is_rival:
            return None
    return header._replace(subheaders=_find_subheaders(header, below))


def missing_column(head: list[TextRow], column: str) -> MissingColumnError:
    """For a head in which `choose_header` found none."""
    usual_width = median_low([row.width for row in head] or [0])
    names = next((row.cells for row in head if row.width >= usual_width), [])
    error = MissingColumnError.among(filter(None, names), column)
    if not (row := _find_name(head, column)):
        return error
    return MissingColumnError(f"{error} (if {row.place} is the header, delete what is above it)")


def name_columns(names: Sequence[str]) -> list[str]:
    """Where a name repeats, its copies get a number."""
    taken, columns = set(names), dict[str, None]()
    for number, name in enumerate(names, 1):
        own = name
        while own in columns or (own != name and own in taken):
            own = f"{own}_{number}"
        columns[own] = None
    return list(columns)


def _find_name(head: list[TextRow], column: str) -> TextRow | None:
    return max((row for row in head if row.names(column)), key=lambda row: row.width, default=None)


def _is_set_apart(row: TextRow, previous: TextRow, following: TextRow) -> bool:
    """By an empty row above it. Some programs write one after every row."""
    return row.number > previous.end + 1 and following.number == row.end + 1


def _is_title(row: TextRow, header: TextRow, body: list[TextRow]) -> bool:
    """Whether `row` could not be the table's own header, with `header` as one of its values."""
    if header.separator and len(row.cells) == 1:
        return not body or _holds_for_half([len(own.cells) > 1 for own in body])
    is_sentence = row.is_spaced and not header.is_spaced and len(row.cells) != len(header.cells)
    if is_sentence or 2 * row.num_filled < header.num_filled:
        return True
    is_too_narrow = row.num_filled == 1 or _holds_for_half([own.width > row.width for own in body])
    return row.width < header.width and is_too_narrow


def _holds_for_half(facts: list[bool]) -> bool:
    return any(facts) and 2 * sum(facts) >= len(facts)


def _find_subheaders(header: TextRow, below: list[TextRow]) -> list[TextRow]:
    """Qualtrics writes each question's wording below its name and then, in CSV, its import id."""
    for count, row in enumerate(below[:2], 1):
        if all(cell.startswith('{"ImportId":') for cell in row.cells[: row.width]):
            return below[:count]
    if below and ("ResponseId", "Response ID") in zip(header.cells, below[0].cells, strict=False):
        return below[:1]
    return []
