"""CSV. The separator and the header are those by which the wanted column is found."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from treeserve.files.table import FileError, Row, Table, find_column, is_same_name, missing_column
from treewire.errors import quote
from treewire.limits import MAX_BODY_BYTES

ReadLines: TypeAlias = Callable[[], Iterator[str]]

_SEPARATORS = ",;\t|"
# A file of one column has no separator, and then spreadsheets leave either kind unquoted.
_NO_SEPARATOR = "\x1f"
_MAX_HEAD_ROWS, _MAX_HEAD_LINES = 20, 200


class _Record(NamedTuple):
    cells: list[str]
    line: int
    last_line: int
    separator: str

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def open_delimited(read_lines: ReadLines, column: str) -> Table:
    csv.field_size_limit(MAX_BODY_BYTES)
    header = _find_header(read_lines, column)
    columns = _make_distinct(header.cells)
    text_column = find_column(header.cells, column)
    if header.cells.count(text_column) > 1:
        raise FileError(f"has several columns named {quote(text_column)}")
    separator = header.separator if len(columns) > 1 else _NO_SEPARATOR

    def read_rows() -> Iterator[Row]:
        lines = islice(read_lines(), header.last_line, None)
        for cells, line, *_ in _read_records(lines, separator, header.last_line, strict=True):
            problem = None
            if "".join(cells[len(columns) :]).strip():
                problem = f"has {len(cells)} cells and the header {len(columns)}; quote its text"
                cells[len(columns) - 1 :] = [separator.join(cells[len(columns) - 1 :])]
            yield Row(dict(zip(columns, cells + [""] * len(columns), strict=False)), line, problem)

    return Table(read_rows, columns, text_column, header.separator)


def _find_header(read_lines: ReadLines, column: str) -> _Record:
    heads = [_read_head(read_lines, separator) for separator in _SEPARATORS]
    headers = [header for head in heads if (header := _choose_header(head, column))]
    if not headers:
        widest = max(chain(*(head[:3] for head in heads)), key=lambda r: r.num_filled, default=None)
        raise missing_column(column, widest.cells if widest else [])
    best, *others = sorted(headers, key=lambda header: (-len(header.cells), header.line))
    # Below the header, a text can hold anything.
    for other in others:
        if len(other.cells) > 1 and other.line < best.line:
            raise _two_headers(other, best)
    return best


def _choose_header(head: list[_Record], column: str) -> _Record | None:
    matches = [record for record in head if any(is_same_name(c, column) for c in record.cells)]
    if not matches:
        return None
    first, fullest = matches[0], max(matches, key=lambda record: record.num_filled)
    # A title may be the column's name. Then it stands alone, above rows of one width.
    widths = {len(record.cells) for record in head if record.line > first.line}
    if fullest is not first and (first.num_filled > 1 or len(widths) > 1 or fullest is head[-1]):
        raise _two_headers(first, fullest)
    return fullest


def _two_headers(first: _Record, second: _Record) -> FileError:
    return FileError(
        f"line {first.line} split at {first.separator!r} and line {second.line} split at"
        f" {second.separator!r} could each be the header. Give the column another name."
    )


def _read_head(read_lines: ReadLines, separator: str) -> list[_Record]:
    lines = islice(read_lines(), _MAX_HEAD_LINES)
    return list(islice(_read_records(lines, separator, 0, strict=False), _MAX_HEAD_ROWS))


def _read_records(
    lines: Iterator[str], separator: str, num_skipped: int, *, strict: bool
) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=True)
    line = num_skipped + 1
    try:
        for cells in reader:
            last_line = num_skipped + reader.line_num
            if "".join(cells).strip():
                yield _Record(cells, line, last_line, separator)
            line = last_line + 1
    except csv.Error as error:
        raise FileError(f"line {line}: a quote is misplaced or never closed ({error})") from None


def _make_distinct(names: list[str]) -> list[str]:
    distinct: dict[str, None] = {}
    for name in names:
        own = name
        while own in distinct or (own != name and own in names):
            own = f"{own}_{len(distinct) + 1}"
        distinct[own] = None
    return list(distinct)
