"""Rows as the bytes of CSV or JSON Lines."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from treeserve.files.reading import JSON_SUFFIXES
from treeserve.files.source import Source
from treeserve.files.table import FileError, Table

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class RowFormat:
    columns: list[str]
    separator: str | None
    """None for JSON Lines."""
    has_byte_order_mark: bool = False
    """Without one, Excel takes UTF-8 for the system's own encoding."""

    @classmethod
    def like(cls, source: Source, columns: list[str], output_path: Path | None) -> Self:
        """As the input was saved, unless the output's suffix says otherwise."""
        with source.path.open("rb") as file:
            is_plain = file.read(3) != codecs.BOM_UTF8 and source.encoding == "utf-8"
        return cls(columns, _choose_separator(source.table, output_path), not is_plain)

    def write_header(self) -> bytes:
        if self.separator is None:
            return b""
        mark = "\ufeff".encode() if self.has_byte_order_mark else b""
        return mark + self.write_rows([{column: column for column in self.columns}])

    def write_rows(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        if self.separator is None:
            text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            csv.writer(text, delimiter=self.separator).writerows(
                [_write_cell(row.get(column, "")) for column in self.columns] for row in rows
            )
        # Half an emoji goes out as the JSON escape that it came in as.
        return text.getvalue().encode(errors="backslashreplace")


def _choose_separator(table: Table, output_path: Path | None) -> str | None:
    suffix = output_path.suffix.lower() if output_path else ""
    if suffix in JSON_SUFFIXES:
        return None
    if suffix == ".csv":
        return table.separator if table.separator in (",", ";") else ","
    if suffix == ".tsv":
        return "\t"
    if suffix in ("", ".txt"):
        return table.separator
    raise FileError(f"{output_path}: the output must be .csv, .tsv or .jsonl")


def _write_cell(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
