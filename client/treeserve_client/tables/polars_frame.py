from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import polars as pl

from treeserve_client.tables.frame import Column, ColumnType, Frame, respell_floats

_DTYPES = {bool: pl.Boolean(), int: pl.Int64(), float: pl.Float64(), str: pl.String()}


class PolarsFrame(Frame):
    library = "polars"

    def __init__(self, table: Any) -> None:
        self.table, self.columns = table, list[str](table.columns)

    def read_rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        # Not by `select`, to which a name may be a pattern.
        chosen = pl.DataFrame([self.table.get_column(name) for name in names])
        return respell_floats(chosen.iter_rows(named=True), names, chosen.dtypes)

    def take(self, positions: Sequence[int]) -> Self:
        return type(self)(self.table[list(positions)])

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        kept = [own for own in self.table.get_columns() if own.name not in columns]
        added = [pl.Series(name, own.cells, _to_dtype(own.type)) for name, own in columns.items()]
        return type(self)(pl.DataFrame([*kept, *added]))


def _to_dtype(kind: ColumnType) -> pl.DataType:
    item = _DTYPES[kind.item]
    if kind.keys:
        return pl.Struct(dict.fromkeys(kind.keys, item))
    return pl.List(item) if kind.is_list else item
