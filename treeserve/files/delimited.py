"""CSV. The separator and the header are those by which the wanted column is found."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TypeAlias

from treeserve.cells import MissingColumnError
from treeserve.files import header as headers
from treeserve.files.header import TextRow
from treeserve.files.inputs import InputFile
from treeserve.files.table import Cells, FileError, ReadOptions, Row, Table
from treewire.limits import MAX_BODY_BYTES

_ReadLines: TypeAlias = Callable[[], Iterator[str]]

_SEPARATORS = ",;\t|"
# A file of one column has no separator, and then spreadsheets leave either kind unquoted.
_NO_SEPARATOR = "\x1f"
_MAX_HEAD_LINES, _NUM_TYPING_ROWS = 200, 1000
# As pandas and Excel write a column of booleans, and pandas one of numbers that has a gap.
_BOOLEAN = re.compile("True|False|TRUE|FALSE")
_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.(0|\d*[1-9])")


class _QuoteError(FileError):
    pass


def open_delimited(file: InputFile, options: ReadOptions) -> Table:
    csv.field_size_limit(MAX_BODY_BYTES)
    read_lines = partial(file.read_lines, options.encoding)
    header = _find_header(read_lines, options.key_column, quotes=options.quotes is not False)
    columns = headers.name_columns([c.lstrip(" ") for c in header.cells], options.context.names)
    separator = header.separator if len(columns) > 1 else _NO_SEPARATOR
    num_skipped = header.number + len(header.lines) - 1

    def split(*, quotes: bool) -> Iterator[TextRow]:
        lines = islice(read_lines(), num_skipped, None)
        return _split(lines, separator, num_skipped, quotes=quotes, strict=True)

    if (quotes := options.quotes) is None:
        is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and file.format.kind == "tsv")
        quotes = not is_tsv or _is_quoted(split(quotes=True), split(quotes=False), len(columns))

    def read_rows() -> Iterator[Row]:
        for cells, number, *_ in split(quotes=quotes):
            problem = None
            if "".join(cells[len(columns) :]).strip():
                problem = f"has {len(cells)} cells and the header {len(columns)}; quote its text"
                cells[len(columns) - 1 :] = [separator.join(cells[len(columns) - 1 :])]
            cells += [""] * len(columns)
            yield Row(dict(zip(columns, cells, strict=False)), number, problem)

    is_padded = "".join(header.lines).count(f"{separator} ") >= max(1, len(columns) - 1)
    first_rows = [row.cells for row in islice(read_rows(), _NUM_TYPING_ROWS) if not row.problem]
    interpret = _make_interpreter(columns, first_rows, is_padded)
    return Table(read_rows, columns, header.separator, interpret)


def _is_quoted(quoted: Iterator[TextRow], unquoted: Iterator[TextRow], width: int) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV. Databases and scripts write them as they are."""
    doubtful = None
    try:
        for row in quoted:
            ends = row.lines[0], row.lines[-1]
            if len(row.lines) > 1 and all(line.count("\t") == width - 1 for line in ends):
                doubtful = doubtful or row
    except _QuoteError:
        # A piece of a row with one quote is the end of a cell of several lines.
        if any(len(row.cells) < width and row.lines[0].count('"') % 2 for row in unquoted):
            raise
        return False
    if doubtful:
        first, count = doubtful.number, len(doubtful.lines)
        raise FileError(
            f"lines {first} to {first + count - 1} could be one row with a quoted cell, or {count}"
            " rows. Give --quotes for the one, or --no-quotes for the other."
        )
    return True


def _make_interpreter(
    columns: list[str], first_rows: list[Cells], is_padded: bool
) -> Callable[[Cells], Cells]:
    """So that a context is what a format with types gives. A column of text is left alone."""

    def find_columns(pattern: re.Pattern[str]) -> list[str]:
        texts = ((name, {row[name].strip() for row in first_rows} - {""}) for name in columns)
        return [name for name, own in texts if own and all(map(pattern.fullmatch, own))]

    booleans, floats = find_columns(_BOOLEAN), find_columns(_FLOAT)

    def interpret(cells: Cells) -> Cells:
        if is_padded:
            cells = {name: cell.lstrip(" ") for name, cell in cells.items()}
        return (
            cells
            | {n: cells[n].lower() for n in booleans if _BOOLEAN.fullmatch(cells[n])}
            | {n: cells[n].removesuffix(".0") for n in floats if _FLOAT.fullmatch(cells[n])}
        )

    return interpret


def _find_header(read_lines: _ReadLines, column: str, *, quotes: bool) -> TextRow:
    def read_head(separator: str) -> list[TextRow]:
        rows = _split(islice(read_lines(), _MAX_HEAD_LINES), separator, 0, quotes=quotes)
        return list(islice(rows, headers.MAX_HEAD_ROWS))

    heads = list(map(read_head, _SEPARATORS))
    found = [header for head in heads if (header := headers.choose_header(head, column))]
    if not found:
        names = headers.guess_names([row for head in heads for row in head[:3]])
        raise MissingColumnError.among(names, column)
    best, *others = sorted(found, key=lambda header: (-len(header.cells), header.number))
    # Below the header, a text can hold anything.
    for other in others:
        if len(other.cells) > 1 and other.number < best.number:
            raise headers.two_headers(other, best)
    return best


def _split(
    lines: Iterator[str], separator: str, num_skipped: int, *, quotes: bool, strict: bool = False
) -> Iterator[TextRow]:
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    # Skipping spaces lets a quoted cell follow one.
    reader = csv.reader(
        take(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=quotes,
        strict=strict,
    )
    number = num_skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                whole = _restore_spaces(cells, taken, separator) if quotes else cells
                yield TextRow(whole, number, separator, tuple(taken))
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise _QuoteError(
            f"line {number}: a quote is misplaced or never closed ({error}). If the file does not"
            " quote its cells, give --no-quotes."
        ) from None


def _restore_spaces(cells: list[str], lines: list[str], separator: str) -> list[str]:
    if not any(line.startswith(" ") or f"{separator} " in line for line in lines):
        return cells
    spaced = next(csv.reader(lines, delimiter=separator))
    if len(spaced) != len(cells):
        return cells
    return [
        own if own.lstrip(" ") == cell else cell for own, cell in zip(spaced, cells, strict=True)
    ]
