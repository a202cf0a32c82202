"""A sheet of an Excel workbook as a table. Its filled cells are held in memory."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from treeserve.files import header as headers
from treeserve.files.header import TextRow
from treeserve.files.inputs import InputFile
from treeserve.files.table import FileError, ReadOptions, Row, Table
from treeserve.files.xlsx import Sheet, SheetEntry, SheetRow, Uncalculated, Workbook
from treeserve_client.tables.cells import is_same_name, read_cell
from treeserve_client.tables.row_context import ContextReader
from treeserve_client.wire.contexts import write_value
from treeserve_client.wire.errors import quote, quote_first

_MAX_CELLS, _MAX_UNPACKED_BYTES = 100_000_000, 2**31
_DAMAGE = (zlib.error, EOFError, ParseError, LookupError, ValueError, RuntimeError)


def open_workbook(file: InputFile, options: ReadOptions) -> Table:
    with _open(file) as book:
        entry, header = _choose_sheet(book, options)
        sheet = book.read_sheet(entry)
    titles, end = _read_header(sheet, header, options.key_column)
    body = [cells for number, cells in sheet.rows.items() if number > end]
    used = sorted(set(titles).union(*body))
    if (num_cells := len(body) * len(used)) > _MAX_CELLS:
        raise FileError(f"has a table of {num_cells:,} cells; the limit is {_MAX_CELLS:,}")
    names = [_write_name(titles.get(index)) for index in used]
    columns = headers.name_columns(names)
    context_columns = ContextReader(options.context, columns).columns
    context_names = {names[columns.index(column)] for column in context_columns}
    with_times = {index for cells in body for index, cell in cells.items() if _has_time(cell)}

    def read_row(number: int, filled: SheetRow) -> Row:
        cells, problem = {}, None
        for index, name, column in zip(used, names, columns, strict=True):
            cell = filled.get(index)
            if isinstance(cell, Uncalculated) and name in context_names:
                problem = (
                    f"has a formula without a saved value in {quote(name)}; "
                    "open the workbook in a spreadsheet, and save it"
                )
            cells[column] = _settle_type(cell, index in with_times)
        return Row(cells, number, problem, "row")

    def read_rows() -> Iterator[Row]:
        return (read_row(number, cells) for number, cells in sheet.fill_merged() if number > end)

    return Table(read_rows, columns, ",", header=names)


@contextmanager
def _open(file: InputFile) -> Iterator[Workbook]:
    try:
        with file.open_bytes() as data, ZipFile(data) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > _MAX_UNPACKED_BYTES:
                raise FileError(f"unpacks to {size:,} bytes; the limit is {_MAX_UNPACKED_BYTES:,}")
            yield Workbook(archive)
    except BadZipFile:
        raise FileError(
            "cannot be read as a workbook: it is damaged, has a password, or is no .xlsx file"
        ) from None
    except _DAMAGE as error:
        raise FileError(f"cannot be read as a workbook: {error!r}") from None


def _choose_sheet(book: Workbook, options: ReadOptions) -> tuple[SheetEntry, TextRow]:
    """Among the visible ones, unless one is named."""
    entries, column = [own for own in book.sheets if own.is_visible], options.key_column
    if options.sheet is not None:
        entries = [own for own in book.sheets if is_same_name(own.name, options.sheet)]
        if not entries:
            known = quote_first([own.name for own in book.sheets])
            raise FileError(f"has no sheet named {quote(options.sheet)}, but {known}")
    found, heads = [], []
    for entry in entries:
        head = _write_head(book.read_sheet(entry, headers.MAX_HEAD_ROWS))
        heads.append(head)
        if header := headers.choose_header(head, column):
            found.append((entry, header))
    if not found:
        raise headers.missing_column(max(heads, key=len, default=[]), column)
    if len(found) > 1:
        names = quote_first([entry.name for entry, _ in found])
        raise FileError(f"has a column {quote(column)} in the sheets {names}. Choose with --sheet.")
    return found[0]


def _write_head(sheet: Sheet) -> list[TextRow]:
    used = sorted(set[int]().union(*sheet.rows.values()))
    return [
        TextRow([_write_name(cells.get(index)) for index in used], number)
        for number, cells in sheet.rows.items()
    ]


def _read_header(sheet: Sheet, header: TextRow, key_column: str) -> tuple[SheetRow, int]:
    """The columns' titles, and the header's last row.

    Where the key's title is merged down, the header is as tall, and a column's lowest title counts.
    """
    first = sheet.rows[header.number]
    keys = [index for index, cell in first.items() if is_same_name(_write_name(cell), key_column)]
    bottom = max(sheet.merged_down.get((header.number, index), header.number) for index in keys)
    titles: SheetRow = {}
    for number, cells in sheet.fill_merged():
        if number > bottom:
            break
        if number >= header.number:
            titles |= cells
    return titles, max(bottom, header.end)


def _write_name(cell: Any) -> str:
    return write_value(read_cell(_settle_type(cell, has_times=True)))


def _has_time(cell: Any) -> bool:
    return isinstance(cell, datetime) and cell.time() != time()


def _settle_type(cell: Any, has_times: bool) -> Any:
    """Excel has one type for dates with or without a time, so the whole column decides."""
    if isinstance(cell, Uncalculated):
        return cell.formula
    if has_times and type(cell) is date:
        return datetime.combine(cell, time())
    return cell.date() if isinstance(cell, datetime) and not has_times else cell
