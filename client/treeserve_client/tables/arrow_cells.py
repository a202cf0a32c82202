"""Arrow's rows as Python's values. A Parquet file and a Ray Data batch are both read here."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

# Rows may share one long value of a dictionary, and each gets its own copy in Python.
_SLICE_ROWS = 32


def read_cells(batch: pa.RecordBatch | pa.Table) -> Iterator[dict[str, Any]]:
    """For each row. Raises `ValueError` for a value that Python has no form for."""
    names, columns = batch.column_names, map(read_values, batch.columns)
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def read_values(column: pa.Array | pa.ChunkedArray) -> Iterator[Any]:
    as_text = _replace_float32(column.type, pa.string())
    if as_text != column.type:
        # Widened by its digits, or 19.99 would be 19.989999771118164.
        column = column.cast(as_text).cast(_replace_float32(column.type, pa.float64()))
    for start in range(0, len(column), _SLICE_ROWS):
        try:
            yield from column.slice(start, _SLICE_ROWS).to_pylist(maps_as_pydicts="lossy")
        except (OverflowError, TypeError) as error:
            raise ValueError(error) from None


def _replace_float32(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    def replace(field: pa.Field) -> pa.Field:
        return field.with_type(_replace_float32(field.type, other))

    match kind:
        case pa.StructType():
            return pa.struct(map(replace, kind))
        case pa.MapType():
            return pa.map_(replace(kind.key_field), replace(kind.item_field), kind.keys_sorted)
        case pa.ListType():
            return pa.list_(replace(kind.value_field))
        case pa.LargeListType():
            return pa.large_list(replace(kind.value_field))
        case pa.FixedSizeListType():
            return pa.list_(replace(kind.value_field), kind.list_size)
    return other if kind == pa.float32() else kind
