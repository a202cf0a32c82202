"""`treeserve suggest`: chooses rows to label, and writes them out with room for their labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from decision.schema.field import Field
from treeserve.calibration.dataset import SUGGESTED_COLUMN, Dataset, Record, identify
from treeserve.calibration.labels import UNKNOWN
from treeserve.calibration.scores import Embedded
from treeserve.calibration.split import Split
from treeserve.files.table import is_same_name
from treeserve.files.writing import RowFormat
from treeserve.learning.corrections import Evidence
from treeserve.learning.selection import select_rows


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

    def __init__(self, dataset: Dataset, path: Path) -> None:
        self._dataset, self._path = dataset, path
        first = dataset.sources[0].table
        self._columns = [*first.columns]
        others = [name for source in dataset.sources for name in source.table.columns]
        names = [field.name for field in dataset.fields]
        for name in [*others, *names, SUGGESTED_COLUMN]:
            if not any(is_same_name(name, column) for column in self._columns):
                self._columns.append(name)
        self._added = {self._spell(name): UNKNOWN for name in names}
        self._added.pop(first.text_column, None)
        self._added[self._spell(SUGGESTED_COLUMN)] = "true"
        self._format = RowFormat.like(dataset.sources[0], self._columns, path)

    def write(self, rows: Sequence[int]) -> None:
        places = [
            (record.path, record.line) for record in map(self._dataset.rows.__getitem__, rows)
        ]
        wanted = set(places)
        cells = {
            (source.path, row.line): {self._spell(name): own for name, own in row.cells.items()}
            for source in self._dataset.sources
            for row in source.table.read_rows()
            if (source.path, row.line) in wanted
        }
        body = self._format.write_rows(cells[place] | self._added for place in places)
        self._path.write_bytes(self._format.write_header() + body)

    def _spell(self, name: str) -> str:
        """As the output does."""
        if name in self._columns:
            return name
        return next(column for column in self._columns if is_same_name(name, column))
