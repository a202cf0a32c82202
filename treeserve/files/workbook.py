"""A sheet of an Excel workbook, held in memory. calamine refuses one that is too large."""

from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from treeserve.cells import MissingColumnError, is_same_name, read_cell
from treeserve.files import header as headers
from treeserve.files.header import TextRow
from treeserve.files.inputs import InputFile
from treeserve.files.table import FileError, ReadOptions, Row, Table
from treewire.contexts import write_value
from treewire.errors import quote, quote_first


class _Sheet(NamedTuple):
    name: str
    rows: dict[int, list[Any]]
    """Those that are not empty, by Excel's number."""

    @property
    def head(self) -> list[TextRow]:
        first = islice(self.rows.items(), headers.MAX_HEAD_ROWS)
        return [TextRow([write_value(read_cell(c)) for c in cells], n) for n, cells in first]


def open_workbook(file: InputFile, options: ReadOptions) -> Table:
    sheet, header = _choose_sheet(_read_sheets(file, options.sheet), options.key_column)
    body = {number: cells for number, cells in sheet.rows.items() if number > header.number}
    used = [
        index
        for index, name in enumerate(header.cells)
        if name or any(cells[index] != "" for cells in body.values())
    ]
    columns = headers.name_columns([header.cells[index] for index in used], options.context.names)
    has_times = {n: any(isinstance(cells[n], datetime) for cells in body.values()) for n in used}

    def read_rows() -> Iterator[Row]:
        for number, cells in body.items():
            values = [_settle_type(cells[index], has_times[index]) for index in used]
            yield Row(dict(zip(columns, values, strict=True)), number, None, "row")

    return Table(read_rows, columns, ",")


def _read_sheets(file: InputFile, wanted: str | None) -> Iterator[_Sheet]:
    """The one that is wanted, or else all that are visible."""
    try:
        with file.location.open("rb") as data, CalamineWorkbook.from_filelike(data) as book:
            sheets = [own for own in book.sheets_metadata if own.typ == SheetTypeEnum.WorkSheet]
            names = [own.name for own in sheets if own.visible == SheetVisibleEnum.Visible]
            if wanted is not None:
                known = [own.name for own in sheets]
                if not (names := [name for name in known if is_same_name(name, wanted)]):
                    raise FileError(f"has no sheet named {quote(wanted)}, but {quote_first(known)}")
            for name in names:
                sheet = book.get_sheet_by_name(name)
                rows = enumerate(sheet.to_python(), 1 + (sheet.start or [0])[0])
                yield _Sheet(name, {n: row for n, row in rows if any(str(c).strip() for c in row)})
    except CalamineError as error:
        raise FileError(f"cannot be read as a workbook: {error}") from None


def _choose_sheet(sheets: Iterator[_Sheet], column: str) -> tuple[_Sheet, TextRow]:
    found, tops = [], []
    for sheet in sheets:
        tops += (head := sheet.head)[:3]
        if header := headers.choose_header(head, column):
            found.append((sheet, header))
    if not found:
        raise MissingColumnError.among(filter(None, headers.guess_names(tops)), column)
    if len(found) > 1:
        names = quote_first([sheet.name for sheet, _ in found])
        raise FileError(f"has a column {quote(column)} in the sheets {names}. Choose with --sheet.")
    return found[0]


def _settle_type(cell: Any, has_times: bool) -> Any:
    """Excel has one type for all numbers, and one for dates with or without a time."""
    if has_times and type(cell) is date:
        return datetime.combine(cell, time())
    if isinstance(cell, float):
        return read_cell(cell)
    return None if cell == "" else cell
