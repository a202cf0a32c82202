"""A caller's table in memory, read as a file is."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from treeserve.files.formats import FileFormat
from treeserve.files.table import ArrowData, FileError, ReadOptions, Row, Table
from treeserve_client.tables.cells import is_same_name, read_cell
from treeserve_client.tables.frame import Frame
from treeserve_client.tables.row_context import ContextReader
from treeserve_client.wire.contexts import ContextError


class InputFrame:
    """Only its contexts and its `label_columns` are read, so other columns may hold anything."""

    folder = Path()
    _wanted: list[str]

    def __init__(self, frame: Frame, name: str, label_columns: Sequence[str]) -> None:
        self.frame, self.name, self._label_columns = frame, name, label_columns
        self.format = FileFormat(frame.library)

    def open(self, options: ReadOptions) -> Table:
        columns, table = list(dict.fromkeys(self.frame.columns)), self.frame.table
        read = ContextReader(options.context, columns).columns
        self._wanted = [name for name in columns if name in read or self._holds_labels(name)]
        has_batches = hasattr(type(table), "to_batches")
        arrow = ArrowData(table.schema, lambda: iter(table.to_batches())) if has_batches else None
        return Table(self._read_rows, columns, None, arrow=arrow)

    def digest(self) -> str:
        """Once it is open. It is the same whichever library holds the rows."""
        digest = hashlib.sha256()
        for row in self._read_rows():
            digest.update(ascii([*map(_to_plain, row.cells.values())]).encode())
        return digest.hexdigest()

    def has_byte_order_mark(self) -> bool:
        return False

    def _holds_labels(self, column: str) -> bool:
        return any(is_same_name(column, name) for name in self._label_columns)

    def _read_rows(self) -> Iterator[Row]:
        """Each is numbered by its position, from 0."""
        try:
            for position, cells in enumerate(self.frame.read_rows(self._wanted)):
                yield Row(cells, position, None, "row")
        except ValueError as error:
            raise FileError(f"cannot be read: {error}") from None


def _to_plain(cell: object) -> object:
    with suppress(ContextError):
        return read_cell(cell)
    return cell
