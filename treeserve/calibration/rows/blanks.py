"""Suggested rows with room for their labels, as a file or as a table."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treeserve.calibration.rows.dataset import SUGGESTED_COLUMN, Dataset
from treeserve.calibration.rows.label_lists import UNKNOWN
from treeserve.files.formats import FileFormat
from treeserve.files.memory import InputFrame
from treeserve.files.source import Source
from treeserve.files.table import Cells, FileError, Row
from treeserve.files.writing import RowFormat, write_cell
from treeserve_client.replacing import replacing
from treeserve_client.tables.cells import find_column, is_same_name
from treeserve_client.tables.frame import Column, ColumnType, Frame
from treeserve_client.tables.libraries import open_frame
from treeserve_client.wire.json_input import is_deeper


class SuggestionFile:
    """The input's columns, one for each field's label, and the mark."""

    def __init__(self, dataset: Dataset, path: Path, escapes_formulas: bool) -> None:
        self._dataset, self._path, sources = dataset, path, dataset.sources
        if FileFormat.of(path.name).kind == "parquet":
            raise FileError(f"{path}: is for writing labels in, so it must be a text format")
        self._blanks = _make_blanks(dataset, sources.columns, mark="true")
        columns = list(dict.fromkeys([*sources.columns, *self._blanks]))
        self._format = RowFormat.like(sources, columns, path, escapes_formulas)
        if self._format.separator and any(_is_nested(*pair) for pair in sources.read_rows()):
            raise FileError(f"{path}: would flatten the nested cells of the contexts; write .jsonl")

    def write(self, rows: Sequence[int]) -> None:
        found, align = self._dataset.find_rows(rows), self._dataset.sources.align
        cells = {n: align(source, row.cells) | self._blanks for n, source, row in found}
        body = self._format.write_rows((cells[n] for n in rows), are_first=True)
        with replacing(self._path) as file:
            file.write(self._format.write_header() + body + self._format.write_footer())


def take_rows(dataset: Dataset, rows: Sequence[int]) -> Any:
    """As the kind of table that they come from. Files, and a mix of kinds, give Arrow."""
    by_source: dict[Source, list[Row]] = defaultdict(list)
    positions: dict[int, int] = {}
    for position, (n, source, row) in enumerate(dataset.find_rows(rows)):
        by_source[source].append(row)
        positions[n] = position
    parts = [_add_blanks(dataset, _take(source, own)) for source, own in by_source.items()]
    return open_frame(_join(parts)).take([positions[n] for n in rows]).table


def _make_blanks(dataset: Dataset, columns: Sequence[str], mark: object) -> Cells:
    """Under the names as `columns` spell them. A column that contexts are made of is left alone."""
    read = [name for source in dataset.sources.each for name in source.reader.columns]
    cells = {field.name: UNKNOWN for field in dataset.fields} | {SUGGESTED_COLUMN: mark}
    blanks = {}
    for name, cell in cells.items():
        if not any(is_same_name(name, column) for column in read):
            exists = any(is_same_name(name, column) for column in columns)
            blanks[find_column(columns, name) if exists else name] = cell
    return blanks


def _is_nested(source: Source, row: Row) -> bool:
    """Whether its context would differ if its cells were text. A plain list's would not."""
    return any(
        path.keys or isinstance(cell := path.read(row.cells), dict) or is_deeper(cell, 1)
        for path in source.reader.paths.values()
    )


def _take(source: Source, rows: Sequence[Row]) -> Frame:
    if isinstance(source.file, InputFrame):
        return source.file.frame.take([row.number for row in rows])
    import pyarrow as pa  # it is slow to import

    cells, arrays = [source.table.interpret(row.cells) for row in rows], {}
    for name in source.table.columns:
        column = [own.get(name) for own in cells]
        try:
            arrays[name] = pa.array(column)
        except (pa.ArrowException, OverflowError):  # a column of JSON or of a sheet may mix types
            arrays[name] = pa.array([None if own is None else write_cell(own) for own in column])
    return open_frame(pa.table(arrays))


def _add_blanks(dataset: Dataset, frame: Frame) -> Any:
    blanks = _make_blanks(dataset, frame.columns, mark=True)
    columns = {
        name: Column(ColumnType(type(cell)), [cell] * len(frame)) for name, cell in blanks.items()
    }
    table = frame.with_columns(columns).table
    if frame.library == "pandas":
        # So that a label of any type can be written over a blank.
        return table.astype({name: object for name, cell in blanks.items() if cell == UNKNOWN})
    return table


def _join(tables: list[Any]) -> Any:
    """Only a library that the caller has used is imported, or else pyarrow."""
    libraries = [open_frame(table).library for table in tables]
    if len(tables) == 1:
        return tables[0]
    if set(libraries) == {"pandas"}:
        import pandas as pd

        return pd.concat(tables)
    if set(libraries) == {"polars"}:
        import polars as pl

        return pl.concat(tables, how="diagonal_relaxed")
    import pyarrow as pa

    converters = {
        "pandas": partial(pa.Table.from_pandas, preserve_index=False),
        "polars": lambda table: table.to_arrow(),
        "arrow": pa.table,
    }
    try:
        converted = [converters[own](table) for own, table in zip(libraries, tables, strict=True)]
        return pa.concat_tables(converted, promote_options="permissive")
    except pa.ArrowException as error:
        raise FileError(f"the tables' columns do not fit together: {error}") from None
