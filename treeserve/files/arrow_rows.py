"""The rows of any files as Arrow batches of one schema."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from treeserve.files.source import Source, Sources
from treeserve.files.writing import measure_cells, write_cell
from treeserve_client.tables.arrow_cells import read_values
from treeserve_client.wire.contexts import mend_surrogates

_Values: TypeAlias = pa.Array | list[Any]

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**22
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError)


def find_schema(sources: Sources) -> pa.Schema:
    """Declared types are kept. A column that no one type can hold is text."""
    first, *others = (s.table.arrow and s.table.arrow.schema for s in sources.each)
    if first and all(other and first.equals(other) for other in others):
        return first
    types = dict.fromkeys(sources.columns, pa.null())
    for _, columns in _read_columns(sources):
        types |= {name: _unify([types[name], *_infer(own)]) for name, own in columns.items()}
    for _, columns in _read_columns(sources):
        types |= {name: pa.string() for name, own in columns.items() if not _fits(own, types[name])}
    return pa.schema(
        (mend_surrogates(name), own if _is_storable(own) else pa.string())
        for name, own in types.items()
    )


def read_batches(sources: Sources, schema: pa.Schema) -> Iterator[pa.Table]:
    for size, columns in _read_columns(sources):
        pairs = zip(sources.columns, schema.types, strict=True)
        arrays = [_convert(columns.get(name, [None] * size), kind) for name, kind in pairs]
        yield pa.Table.from_arrays(arrays, schema=schema)


def _read_columns(sources: Sources) -> Iterator[tuple[int, dict[str, _Values]]]:
    """Each batch's length and columns."""
    for source in sources.each:
        for size, columns in _read_own_columns(source):
            yield size, sources.align(source, columns)


def _read_own_columns(source: Source) -> Iterator[tuple[int, dict[str, _Values]]]:
    if arrow := source.table.arrow:
        left, batches = source.num_rows, arrow.read_batches()
        while left:
            batch = next(batches).slice(0, left)
            left -= len(batch)
            yield len(batch), dict(zip(batch.column_names, batch.columns, strict=True))
        return
    rows = (row.cells for row in source.read_rows())
    for cells in constrained_batches(rows, _BATCH_BYTES, _BATCH_ROWS, measure_cells, strict=False):
        yield len(cells), {name: [own.get(name) for own in cells] for name in source.table.columns}


def _infer(values: _Values) -> list[pa.DataType]:
    if not isinstance(values, list):
        return [values.type]
    # Kind by kind, or Arrow would take a time among dates for a date.
    kinds = dict.fromkeys(map(type, values))
    try:
        return [pa.array([own for own in values if type(own) is kind]).type for kind in kinds]
    except _MISFITS:
        return [pa.string()]


def _unify(types: Iterable[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema({"cell": own}) for own in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _fits(values: _Values, kind: pa.DataType) -> bool:
    """Whether they read back as they were. Arrow would store a nested `true` as 1.0 in silence."""
    if kind == pa.string() or (not isinstance(values, list) and values.type == kind):
        return True
    with suppress(*_MISFITS):
        stored = read_values(_convert(values, kind))
        return all(map(_is_same, _list_values(values), stored))
    return False


def _is_same(value: Any, stored: Any) -> bool:
    if isinstance(value, dict) and isinstance(stored, dict):
        return all(_is_same(value.get(key), stored.get(key)) for key in value | stored)
    if isinstance(value, list) and isinstance(stored, list):
        return len(value) == len(stored) and all(map(_is_same, value, stored))
    if isinstance(value, float) and math.isnan(value):
        return isinstance(stored, float) and math.isnan(stored)
    return isinstance(value, bool) == isinstance(stored, bool) and bool(value == stored)


def _is_storable(kind: pa.DataType) -> bool:
    """Parquet has no object without keys, and its readers limit nesting."""
    with suppress(pa.ArrowException, OSError):
        pq.write_table(pa.schema({"cell": kind}).empty_table(), file := io.BytesIO())
        pq.read_schema(file)
        return True
    return False


def _convert(values: _Values, kind: pa.DataType) -> pa.Array:
    if not isinstance(values, list) and values.type == kind:
        return values
    values = _list_values(values)
    if kind == pa.string():
        values = [None if own is None else mend_surrogates(write_cell(own)) for own in values]
    return pa.array(values, kind)


def _list_values(values: _Values) -> list[Any]:
    return values if isinstance(values, list) else list(read_values(values))
