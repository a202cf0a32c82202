"""Reads each field's labels from the column of its name, as people write them."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from decision.schema.examples import find_contradiction
from decision.schema.field import Field, list_cases
from treeserve.files.table import FileError, Row, Table, find_column, is_same_name
from treewire.errors import quote, quote_first
from treewire.response import Value

Label: TypeAlias = frozenset[int]
"""The indices of the values that apply."""

UNKNOWN = "?"
_BOOLEAN_SPELLINGS = {True: ("yes", "y", 1.0), False: ("no", "n", 0.0)}


class Labels(NamedTuple):
    by_field: dict[str, Label]
    is_complete: bool
    """It has every field that is part of the decision."""


def read_labels(table: Table, fields: Sequence[Field]) -> list[Labels]:
    """For each row. Raises `FileError`."""
    others = [name for name in table.columns if name != table.text_column]
    readers = {
        field.name: _Column(field, find_column(others, field.name))
        for field in fields
        if any(is_same_name(name, field.name) for name in others)
    }
    labels = [_read_row(row, fields, readers) for row in table.read_rows()]
    for reader in readers.values():
        reader.check_blanks()
    return labels


def as_value(field: Field, label: Label) -> Value | list[Value]:
    values = [field.values[index] for index in sorted(label)]
    return values if field.label_counts else values[0]


def _read_row(row: Row, fields: Sequence[Field], readers: dict[str, "_Column"]) -> Labels:
    by_field, is_complete = {}, True
    absent: list[tuple[str, ...]] = []
    values: dict[str, Value | list[Value]] = {}
    for field in fields:
        if any(field.path[: len(path)] == path for path in absent):
            continue
        reader = None if row.problem else readers.get(field.name)
        exists = any(case.holds(values, is_partial=True) for case in list_cases([field]))
        if reader is None or (label := reader.read(row, exists)) is None:
            is_complete = False
            continue
        by_field[field.name], values[field.name] = label, as_value(field, label)
        if field.is_presence and field.find(False) in label:
            absent.append(field.path)
    if problem := find_contradiction(fields, values):
        raise FileError(f"line {row.line}: {problem}")
    return Labels(by_field, is_complete)


class _Column:
    def __init__(self, field: Field, name: str) -> None:
        self._field, self._name = field, name
        self._exact = {key: index for index, key in enumerate(field.keys)}
        self._loose: dict[Hashable, set[int]] = defaultdict(set)
        for index, (key, value) in enumerate(zip(field.keys, field.values, strict=True)):
            for spelling in (
                _loosen(key),
                *(_BOOLEAN_SPELLINGS[value] if isinstance(value, bool) else ()),
            ):
                self._loose[spelling].add(index)
        self._first_blank_line, self._has_labels = 0, False

    def read(self, row: Row, exists: bool) -> Label | None:
        """`exists` is false if the row's other labels leave a dependent field no choices."""
        if not (exists or _as_text(row.cells.get(self._name, "")).strip()):
            return frozenset([] if self._field.label_counts else [self._field.find(None)])
        cell = row.cells.get(self._name, UNKNOWN)
        text = _as_text(cell)
        if text not in self._exact:
            if not text.strip():
                self._first_blank_line = self._first_blank_line or row.line
            if text.strip() in ("", UNKNOWN) or (cell is None and "null" not in self._exact):
                return None
        self._has_labels = True
        parts = self._split(text) if self._field.label_counts else [text]
        return frozenset(self._find(part, row.line) for part in parts)

    def check_blanks(self) -> None:
        nothing = "[]" if self._field.label_counts else "null" if None in self._field.values else ""
        if nothing and self._first_blank_line and self._has_labels:
            raise FileError(
                f"line {self._first_blank_line}: {quote(self._name)} is empty, which could mean"
                f" {nothing} or no label. Write {nothing}, or {UNKNOWN} for no label."
            )

    def _split(self, text: str) -> list[str]:
        if text in self._exact:
            return [text]
        with suppress(ValueError, RecursionError):
            if isinstance(items := json.loads(text), list):
                return list(map(_as_text, items))
        return [part for part in re.split(r"[,;|\n]", text) if part.strip()]

    def _find(self, text: str, line: int) -> int:
        if text in self._exact:
            return self._exact[text]
        # `treeserve decide` puts the apostrophe before what looks like a formula.
        matches = self._loose.get(_loosen(text)) or self._loose.get(_loosen(text.removeprefix("'")))
        if matches and len(matches) == 1:
            return min(matches)
        keys = [self._field.keys[n] for n in sorted(matches)] if matches else self._field.keys
        listed = quote_first(keys)
        problem = "could be any of" if matches else "is none of"
        raise FileError(
            f"line {line}: {quote(self._name)} has {quote(text)}, which {problem} {listed}"
        )


def _as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell)


def _loosen(text: str) -> Hashable:
    """Without what spreadsheets change: case, spaces and the way that a number is written."""
    text = text.strip().casefold()
    # 1,000 is left alone, as it could be one or a thousand.
    if re.fullmatch(r"[+-]?\d+(\.\d+|,\d\d?)?", text):
        return float(text.replace(",", "."))
    return text
