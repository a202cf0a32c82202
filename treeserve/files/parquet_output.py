"""A Parquet file cannot be continued. So the answers wait in a journal, which can."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from treeserve.columns import AnswerColumns
from treeserve.files.arrow_rows import find_schema, read_batches
from treeserve.files.output import (
    Checkpoint,
    Output,
    already_exists,
    locate_checkpoint,
    open_output,
)
from treeserve.files.source import Sources

_GROUP_BYTES = 2**24


class ParquetOutput:
    def __init__(self, path: Path, sources: Sources, answers: AnswerColumns) -> None:
        self._path, self._sources, self._answers = path, sources, answers
        self._journal = path.with_name(f"{path.name}.answers")
        self._input_schema = find_schema(sources)

    @contextmanager
    def open(self, checkpoint: Checkpoint, overwrite: bool) -> Iterator[Output]:
        """Gives the journal, which takes a line of JSON with each row's answers."""
        is_taken = self._path.exists() and self._path.stat().st_size
        if is_taken and not (overwrite or locate_checkpoint(self._journal).exists()):
            raise already_exists(self._path)
        with open_output(self._journal, checkpoint, overwrite) as output:
            yield output
            self._write()
        self._journal.unlink()

    def _write(self) -> None:
        """Under another name first, so that no reader finds half a file."""
        draft = self._path.with_name(f"{self._path.name}.new")
        schema = pa.schema(
            [*self._input_schema, *self._answers.arrow_schema], self._input_schema.metadata
        )
        try:
            with draft.open("wb") as file:
                with pq.ParquetWriter(file, schema) as writer:
                    for group in _group(self._join(schema)):
                        writer.write_table(group)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _join(self, schema: pa.Schema) -> Iterator[pa.Table]:
        with self._journal.open("rb") as lines:
            for batch in read_batches(self._sources, self._input_schema):
                added = self._answers.to_arrow([*map(json.loads, islice(lines, len(batch)))])
                yield pa.Table.from_arrays([*batch.columns, *added.columns], schema=schema)


def _group(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Row groups that are large enough to read quickly, and small enough to hold."""
    waiting, num_bytes = [], 0
    for table in tables:
        waiting.append(table)
        if (num_bytes := num_bytes + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting, num_bytes = [], 0
    if waiting:
        yield pa.concat_tables(waiting)
