"""A Parquet file cannot be continued. So the answers wait in a journal, which can."""

import json
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from more_itertools import constrained_batches

from treeserve.files.arrow_rows import find_schema, read_batches
from treeserve.files.output import OutputFile
from treeserve.files.source import Sources
from treeserve_client.replacing import replacing
from treeserve_client.tables.arrow_frame import to_arrow_type
from treeserve_client.tables.columns import AnswerColumns

# Row groups are large enough to read quickly, and small enough to hold.
_GROUP_BYTES = 2**24


class ParquetOutput(OutputFile):
    """Its draft is the journal, which takes a line of JSON with each row's answers."""

    def __init__(self, path: Path, sources: Sources, answers: AnswerColumns) -> None:
        super().__init__(path)
        self._draft = self._first_place = path.with_name(f"{path.name}.answers")
        self._sources, self._answers = sources, answers
        self._input_schema = find_schema(sources)

    def _publish(self) -> None:
        added = [(name, to_arrow_type(kind)) for name, kind in self._answers.types.items()]
        schema = pa.schema([*self._input_schema, *added], self._input_schema.metadata)
        tables, measure = self._join(schema), attrgetter("nbytes")
        with replacing(self._path) as file, pq.ParquetWriter(file, schema) as writer:
            for group in constrained_batches(tables, _GROUP_BYTES, get_len=measure, strict=False):
                writer.write_table(pa.concat_tables(group))
        self._draft.unlink()

    def _join(self, schema: pa.Schema) -> Iterator[pa.Table]:
        with self._draft.open("rb") as lines:
            for batch in read_batches(self._sources, self._input_schema):
                columns = self._answers.gather([*map(json.loads, islice(lines, len(batch)))])
                added = [pa.array(own.cells, to_arrow_type(own.type)) for own in columns.values()]
                yield pa.Table.from_arrays([*batch.columns, *added], schema=schema)
