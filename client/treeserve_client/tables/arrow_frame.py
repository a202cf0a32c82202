from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from treeserve_client.tables.arrow_cells import read_cells
from treeserve_client.tables.frame import Column, ColumnType, Frame, check_unique

_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


class ArrowFrame(Frame):
    """Of a Table or a RecordBatch."""

    library = "arrow"

    def __init__(self, table: Any) -> None:
        self.table, self.columns = table, list[str](table.column_names)

    def read_rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        check_unique(self.columns, names)
        return read_cells(self.table.select(names))

    def take(self, positions: Sequence[int]) -> Self:
        # Arrow's own `take` fails on the string views that polars gives.
        rows = [self.table.slice(position, 1) for position in positions]
        join = pa.concat_tables if isinstance(self.table, pa.Table) else pa.concat_batches
        return type(self)(join([self.table.slice(0, 0), *rows]))

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        table = self.table.select([n for n, name in enumerate(self.columns) if name not in columns])
        for name, column in columns.items():
            table = table.append_column(name, pa.array(column.cells, to_arrow_type(column.type)))
        return type(self)(table)


def to_arrow_type(kind: ColumnType) -> pa.DataType:
    item = _TYPES[kind.item]
    if kind.keys:
        # pandas reads a struct as a dict, but a map as a list of pairs.
        return pa.struct(dict.fromkeys(kind.keys, item))
    return pa.list_(item) if kind.is_list else item
