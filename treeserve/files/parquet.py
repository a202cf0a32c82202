"""Parquet, a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq

from treeserve.files.inputs import InputFile
from treeserve.files.table import ArrowData, Cells, FileError, Row, Table

_BUFFER_BYTES, _BATCH_BYTES, _MAX_BATCH_ROWS = 2**18, 2**22, 1024


def open_parquet(file: InputFile) -> Table:
    with _open(file) as parquet:
        schema = parquet.schema_arrow
    if len(set(schema.names)) < len(schema):
        raise FileError("has several columns of one name")

    def read_batches() -> Iterator[pa.RecordBatch]:
        with _open(file) as parquet:
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                fitting = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                size = min(max(1, fitting), _MAX_BATCH_ROWS)
                yield from parquet.iter_batches(size, [index], use_threads=False)

    def read_rows() -> Iterator[Row]:
        numbers = count(1)
        for batch in read_batches():
            yield from (Row(cells, next(numbers), None, "row") for cells in _to_cells(batch))

    return Table(read_rows, schema.names, None, arrow=ArrowData(schema, read_batches))


def _to_cells(batch: pa.RecordBatch) -> list[Cells]:
    for index, column in enumerate(batch.schema):
        if column.type == pa.float32():
            # Widened by its digits, or 0.1 would be 0.10000000149.
            widened = batch[index].cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, column.name, widened)
    try:
        cells: list[Cells] = batch.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError, TypeError) as error:
        raise FileError(f"has a value that cannot be read: {error}") from None
    return cells


@contextmanager
def _open(file: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        # By default, a row group's columns are each read whole.
        with pq.ParquetFile(file.location, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"cannot be read as Parquet: {error}") from None
