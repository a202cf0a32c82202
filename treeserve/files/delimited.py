"""CSV. Its separator, header and quotes are those under which the rows line up."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from treeserve.files import header as headers
from treeserve.files.header import TextRow
from treeserve.files.inputs import InputFile
from treeserve.files.misfits import find_misfits
from treeserve.files.quoting import (
    Quoting,
    check_swallowed_rows,
    choose_quoting,
    restore_spaces,
    split_lines,
)
from treeserve.files.table import Cells, FileError, ReadOptions, Row, Table
from treeserve_client.tables.cells import is_same_name
from treeserve_client.wire.limits import MAX_BODY_BYTES

_SEPARATORS = ",;\t|"
# A file of one column has no separator, and then spreadsheets leave either kind unquoted.
_NO_SEPARATOR = "\x1f"
_MAX_HEAD_LINES, _NUM_TYPING_ROWS = 200, 1000
# As pandas and Excel write a column of booleans, and pandas one of numbers that has a gap.
_BOOLEAN = re.compile("True|False|TRUE|FALSE")
_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.(0|\d*[1-9])")


def open_delimited(file: InputFile, options: ReadOptions) -> Table:
    csv.field_size_limit(MAX_BODY_BYTES)
    header = _find_header(file, options)
    names = [cell.lstrip(" ") for cell in header.cells]
    columns, width = headers.name_columns(names), len(names)
    separator = header.separator if width > 1 else _NO_SEPARATOR

    def split(quoting: Quoting) -> Iterator[TextRow]:
        lines = islice(file.read_lines(options.encoding), header.end, None)
        rows = split_lines(lines, separator, quoting, header.end + 1)
        return islice(rows, options.limit and options.limit + _NUM_TYPING_ROWS)

    quoting = Quoting.NONE
    if options.quotes is not False:
        # Spreadsheets quote a TSV's cells as in CSV. Databases and scripts write them as they are.
        is_tsv = separator == "\t" or (width == 1 and file.format.kind == "tsv")
        may_be_unquoted = is_tsv and options.quotes is None
        quoting = choose_quoting(split, width, may_be_unquoted=may_be_unquoted)
        if may_be_unquoted:
            check_swallowed_rows(split(quoting), width)
    wanted = {
        index
        for index, name in enumerate(names)
        if any(is_same_name(name, own) for own in options.context.names)
    }

    def read_rows() -> Iterator[Row]:
        rows = (restore_spaces(row, quoting) for row in split(quoting))
        for row, problem in find_misfits(rows, header, wanted):
            cells = row.cells + [""] * width
            if problem and row.width > width:
                cells[width - 1] = separator.join(row.cells[width - 1 :])
            yield Row(dict(zip(columns, cells, strict=False)), row.number, problem)

    first_rows = [row.cells for row in islice(read_rows(), _NUM_TYPING_ROWS) if not row.problem]
    respell = _make_respeller(columns, first_rows, header.is_spaced)
    return Table(
        read_rows,
        columns,
        header.separator if width > 1 else ",",
        respell,
        header=names,
        num_subheaders=len(header.subheaders),
    )


def _make_respeller(
    columns: list[str], first_rows: list[Cells], is_spaced: bool
) -> Callable[[Cells], Cells]:
    """So that a context is what a format with types gives. A column of text is left alone."""

    def find_columns(pattern: re.Pattern[str]) -> list[str]:
        texts = ((name, {row[name].strip() for row in first_rows} - {""}) for name in columns)
        return [name for name, own in texts if own and all(map(pattern.fullmatch, own))]

    booleans, floats = find_columns(_BOOLEAN), find_columns(_FLOAT)

    def respell(cells: Cells) -> Cells:
        if is_spaced:
            cells = {name: cell.lstrip(" ") for name, cell in cells.items()}
        return (
            cells
            | {n: cells[n].lower() for n in booleans if _BOOLEAN.fullmatch(cells[n])}
            | {n: cells[n].removesuffix(".0") for n in floats if _FLOAT.fullmatch(cells[n])}
        )

    return respell


def _find_header(file: InputFile, options: ReadOptions) -> TextRow:
    lines = list(islice(file.read_lines(options.encoding), _MAX_HEAD_LINES))
    column = options.key_column
    quoting = Quoting.NONE if options.quotes is False else Quoting.DOUBLED

    def read_head(separator: str) -> list[TextRow]:
        rows = split_lines(iter(lines), separator, quoting, strict=False)
        return list(islice(rows, headers.MAX_HEAD_ROWS))

    def rank(head: list[TextRow]) -> tuple[bool, int, bool]:
        """A text can hold any separator, and even the column's name between two."""
        split_rows = [row for row in head if len(row.cells) > 1]
        begins_with_header = any(row is head[0] and row.names(column) for row in split_rows)
        lines_by_width = Counter(len(row.cells) for row in split_rows for _ in row.lines)
        num_aligned = max(lines_by_width.values(), default=0)
        return begins_with_header, num_aligned, any(row.names(column) for row in split_rows)

    head = max(map(read_head, _SEPARATORS), key=rank)
    if not head:
        raise FileError("is empty")
    if not (header := headers.choose_header(head, column)):
        raise headers.missing_column(head, column)
    return header
