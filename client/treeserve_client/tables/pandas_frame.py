from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from treeserve_client.tables.frame import Column, Frame, check_unique, respell_floats

# These can all be missing, so a failed row changes no column's type.
_DTYPES = {bool: "boolean", int: "Int64", float: "float64", str: "string"}


class PandasFrame(Frame):
    library = "pandas"

    def __init__(self, table: Any) -> None:
        self.table, self.columns = table, [str(name) for name in table.columns]

    def read_rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        check_unique(self.columns, names)
        chosen = self.table.iloc[:, [self.columns.index(name) for name in names]]
        rows = (dict(zip(names, row, strict=True)) for row in chosen.itertuples(False, None))
        return respell_floats(rows, names, chosen.dtypes)

    def take(self, positions: Sequence[int]) -> Self:
        return type(self)(self.table.iloc[list(positions)])

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        kept = self.table.loc[:, [name not in columns for name in self.columns]]
        added = pd.DataFrame({name: _to_series(column) for name, column in columns.items()})
        joined = pd.concat([kept, added.set_axis(kept.index)], axis=1)
        joined.attrs = self.table.attrs
        return type(self)(joined)


def _to_series(column: Column) -> Any:
    is_nested = column.type.is_list or column.type.keys
    return pd.Series(column.cells, dtype=object if is_nested else _DTYPES[column.type.item])
