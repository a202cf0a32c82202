"""Parquet, a few rows at a time, however large its row groups are."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from treeserve.files.inputs import InputFile
from treeserve.files.table import ArrowData, FileError, Row, Table
from treeserve_client.tables.arrow_cells import read_cells

_BUFFER_BYTES, _BATCH_BYTES = 2**18, 2**22
_MAX_PROBE_ROWS, _MAX_BATCH_ROWS = 16, 1024


def open_parquet(file: InputFile) -> Table:
    with _open(file) as parquet:
        schema = parquet.schema_arrow
    if len(set(schema.names)) < len(schema):
        raise FileError("has several columns of one name")

    batch_sizes: dict[int, int] = {}

    def read_batches() -> Iterator[pa.RecordBatch]:
        with _open(file) as parquet:
            for group in range(parquet.num_row_groups):
                if group not in batch_sizes:
                    batch_sizes[group] = _measure_batch_size(parquet, group)
                for batch in parquet.iter_batches(batch_sizes[group], [group], use_threads=False):
                    yield from _split(batch)

    def read_rows() -> Iterator[Row]:
        rows = chain.from_iterable(map(read_cells, read_batches()))
        try:
            yield from (Row(cells, number, None, "row") for number, cells in enumerate(rows, 1))
        except ValueError as error:
            raise FileError(f"has a value that cannot be read: {error}") from None

    return Table(read_rows, schema.names, None, arrow=ArrowData(schema, read_batches))


def _measure_batch_size(parquet: pq.ParquetFile, group: int) -> int:
    """By decoding the row group. The size that a file states counts a repeated value only once."""
    stated = parquet.metadata.row_group(group)
    probe_rows = min(_count_fitting(stated.num_rows, stated.total_byte_size), _MAX_PROBE_ROWS)
    # Arrow's dictionaries stay encoded, and every probe would get a copy of each.
    columns = [own.name for own in parquet.schema_arrow if not pa.types.is_dictionary(own.type)]
    probes = parquet.iter_batches(probe_rows, [group], columns, use_threads=False)
    largest = max((probe.get_total_buffer_size() for probe in probes), default=0)
    return min(_count_fitting(probe_rows, largest), _MAX_BATCH_ROWS)


def _split(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Into parts that stay small once Arrow's dictionaries are decoded too."""
    lengths = [
        pc.binary_length(column.dictionary).take(column.indices)
        for column in batch.columns
        if isinstance(column, pa.DictionaryArray)
    ]
    step = _count_fitting(1, sum(pc.max(own).as_py() or 0 for own in lengths))
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _count_fitting(num_rows: int, num_bytes: int) -> int:
    """How many such rows make a batch."""
    return max(1, _BATCH_BYTES * num_rows // max(1, num_bytes))


@contextmanager
def _open(file: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        # By default, a row group's columns are each read whole.
        with file.open_bytes() as data:
            yield pq.ParquetFile(data, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"cannot be read as Parquet: {error}") from None
