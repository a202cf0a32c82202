"""Rows as the bytes of CSV, JSON Lines or a JSON array. A file can be continued after any batch."""

import csv
import gzip
import io
import json
import math
import re
from base64 import b64encode
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Self

from treeserve.files.formats import FileFormat
from treeserve.files.source import Sources
from treeserve.files.table import Cells, FileError

FORMULA_START = r"\s*[=+\-@]|[\t\r]"
_FORMULA = re.compile(FORMULA_START)
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class RowFormat:
    columns: list[str]
    separator: str | None = None
    """None for JSON."""
    is_array: bool = False
    is_gzip: bool = False
    has_byte_order_mark: bool = False
    """Without one, Excel takes UTF-8 for the system's own encoding."""
    escapes_formulas: bool = True
    blank_if_null: Collection[str] = ()
    """The columns in which a null is an empty cell, and no value."""
    titles: Mapping[str, str] = field(default_factory=dict)
    """A column's name in the input's header, which may repeat in CSV and TSV."""

    @classmethod
    def like(
        cls, sources: Sources, columns: list[str], path: Path | None, escapes_formulas: bool = True
    ) -> Self:
        """As the first input was saved, unless the output's suffix says otherwise."""
        first, (kind, is_gzip) = sources.each[0], FileFormat.of(path.name if path else "")
        own = first.table.separator
        separators = {"csv": own if own in (",", ";") else ",", "tsv": "\t", "txt": own, "": own}
        if kind not in (*separators, "jsonl", "json"):
            raise FileError(f"{path}: the output must be .csv, .tsv, .jsonl, .json or .parquet")
        is_plain = sources.options.encoding == "utf-8" and first.file.format.kind != "xlsx"
        is_typed = first.file.format.kind in ("xlsx", "parquet")
        return cls(
            columns,
            separators.get(kind),
            is_array=kind == "json",
            is_gzip=is_gzip,
            has_byte_order_mark=not is_plain or first.file.has_byte_order_mark(),
            escapes_formulas=escapes_formulas,
            blank_if_null=set(sources.columns) if is_typed else (),
            titles={
                column: title
                for source in sources.each
                for column, title in zip(source.table.columns, source.table.header, strict=False)
                if title.strip() and title != column
            },
        )

    def write_header(self) -> bytes:
        if self.separator is None:
            return self._encode("[" if self.is_array else "")
        titles = {column: self.titles.get(column, column) for column in self.columns}
        header = self._write_delimited([titles])
        return self._encode("\ufeff" * self.has_byte_order_mark + header)

    def write_rows(self, rows: Iterable[Cells], *, are_first: bool = False) -> bytes:
        if self.separator is not None:
            return self._encode(self._write_delimited(rows))
        if not self.is_array:
            return self._encode("".join(f"{write_json(row)}\n" for row in rows))
        text = "".join(f",\n{write_json(row)}" for row in rows)
        return self._encode(text[1:] if are_first else text)

    def write_footer(self) -> bytes:
        return self._encode("\n]\n" if self.is_array else "")

    def _write_delimited(self, rows: Iterable[Cells]) -> str:
        assert self.separator
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator).writerows(
            [self._write_cell(column, row.get(column, "")) for column in self.columns]
            for row in rows
        )
        return text.getvalue()

    def _write_cell(self, column: str, cell: object) -> str:
        is_null = cell is None or (isinstance(cell, float) and math.isnan(cell))
        text = "" if is_null and column in self.blank_if_null else write_cell(cell)
        is_formula = _FORMULA.match(text) and not _NUMBER.fullmatch(text)
        return f"'{text}" if is_formula and self.escapes_formulas else text

    def _encode(self, text: str) -> bytes:
        # Half an emoji goes out as the JSON escape that it came in as.
        data = text.encode(errors="backslashreplace")
        # Gzip files may be joined end to end.
        return gzip.compress(data, 6, mtime=0) if self.is_gzip and data else data


def measure_cells(cell: object) -> int:
    """Roughly the bytes that a row or a cell takes, both to hold and to write."""
    if isinstance(cell, dict):
        return sum(map(measure_cells, cell.values()))
    if isinstance(cell, list):
        return sum(map(measure_cells, cell))
    return len(cell) if isinstance(cell, str | bytes) else 8


def write_cell(cell: object) -> str:
    if cell is None or isinstance(cell, int | float | list | dict):
        return write_json(cell)
    if isinstance(cell, Decimal):
        return f"{cell:f}"  # or a zero with eight places would be 0E-8
    return b64encode(cell).decode() if isinstance(cell, bytes) else str(cell)


def write_json(value: object) -> str:
    try:
        return _STRICT.encode(value)
    except (ValueError, TypeError):
        return _STRICT.encode(_make_writable(value))


def _make_writable(value: object) -> object:
    """JSON has neither NaN nor infinity, and its keys are text."""
    if isinstance(value, dict):
        return {write_cell(key): _make_writable(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_make_writable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_other(cell: object) -> str:
    return cell.isoformat() if isinstance(cell, date | time) else write_cell(cell)


_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_write_other)
