"""`treeserve suggest`: chooses rows to label, and writes them out with room for their labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from decision.schema.field import Field
from treeserve.calibration.dataset import SUGGESTED_COLUMN, Dataset, Record, identify
from treeserve.calibration.label_lists import UNKNOWN
from treeserve.calibration.scores import Embedded
from treeserve.calibration.split import Split
from treeserve.files.formats import FileFormat
from treeserve.files.source import Source
from treeserve.files.table import FileError, Row
from treeserve.files.writing import RowFormat
from treeserve.learning.corrections import Evidence
from treeserve.learning.selection import select_rows
from treeserve_client.replacing import replacing
from treeserve_client.tables.cells import find_column, is_same_name
from treeserve_client.wire.json_input import is_deeper


def list_usable_rows(
    fields: Sequence[Field], records: Mapping[int, Record], held_out_share: float
) -> list[int]:
    """Each text once, in random order. A guarantee's held-out rows must not steer the choice."""
    fitted = Split(records, len(fields), held_out_share).fitted
    return [*{identify(t): n for n in fitted if isinstance(t := records[n].text, str)}.values()]


def suggest_rows(
    fields: Sequence[Field], records: Mapping[int, Record], embedded: Embedded, num_rows: int
) -> list[int]:
    """Among the unlabelled rows that are embedded, the most useful first."""
    rows = [*embedded.vectors]
    labels = [records[n].labels.by_field for n in rows]
    evidence = Evidence(None, np.array([*embedded.vectors.values()]), embedded.names, labels)
    return [rows[index] for index in select_rows(fields, evidence, num_rows)]


class SuggestionFile:
    """The input's columns, one for each field's label, and the mark."""

    def __init__(self, dataset: Dataset, path: Path, escapes_formulas: bool) -> None:
        self._dataset, self._path, sources = dataset, path, dataset.sources
        if FileFormat.of(path.name).kind == "parquet":
            raise FileError(f"{path}: is for writing labels in, so it must be a text format")
        columns, self._added = [*sources.columns], {}
        added = {field.name: UNKNOWN for field in dataset.fields} | {SUGGESTED_COLUMN: "true"}
        read = [name for source in sources.each for name in source.reader.columns]
        for name, cell in added.items():
            if not any(is_same_name(name, column) for column in columns):
                columns.append(name)
            if not any(is_same_name(name, column) for column in read):
                self._added[find_column(columns, name)] = cell
        self._format = RowFormat.like(sources, columns, path, escapes_formulas)
        if self._format.separator and any(_is_nested(*pair) for pair in sources.read_rows()):
            raise FileError(f"{path}: would flatten the nested cells of the contexts; write .jsonl")

    def write(self, rows: Sequence[int]) -> None:
        found, align = self._dataset.find_rows(rows), self._dataset.sources.align
        cells = {n: align(source, row.cells) | self._added for n, source, row in found}
        body = self._format.write_rows((cells[n] for n in rows), are_first=True)
        with replacing(self._path) as file:
            file.write(self._format.write_header() + body + self._format.write_footer())


def _is_nested(source: Source, row: Row) -> bool:
    """Whether its context would differ if its cells were text. A plain list's would not."""
    return any(
        path.keys or isinstance(cell := path.read(row.cells), dict) or is_deeper(cell, 1)
        for path in source.reader.paths.values()
    )
