"""Reads each field's labels from the column of its name, as people write them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from decision.schema.examples import find_contradiction
from decision.schema.field import Field, list_cases
from treeserve.calibration.rows.class_names import name_classes, read_class_names
from treeserve.calibration.rows.label_lists import UNKNOWN, as_text, propose_splits, read_items
from treeserve.files.source import Source
from treeserve.files.table import FileError, Row
from treeserve.files.writing import FORMULA_START
from treeserve_client.tables.cells import find_column, is_same_name, read_cell
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import quote, quote_first
from treeserve_client.wire.response import Value

Label: TypeAlias = frozenset[Any]
"""The indices of the values that apply. Where the schema has no values, their texts."""

_BOOLEAN_SPELLINGS = {True: ("yes", "y", 1.0), False: ("no", "n", 0.0)}


class Labels(NamedTuple):
    by_field: dict[str, Label]
    is_complete: bool
    """It has every field that is part of the decision."""


def read_labels(source: Source, fields: Sequence[Field]) -> list[Labels]:
    """For each row. Raises `FileError`."""
    others = [name for name in source.table.columns if name not in source.reader.columns]
    readers = {
        field.name: _Column(field, find_column(others, field.name), source)
        for field in fields
        if any(is_same_name(name, field.name) for name in others)
    }
    labels = [_read_row(row, fields, readers) for row in source.read_rows()]
    for reader in readers.values():
        reader.check_blanks()
    return labels


def as_value(field: Field, label: Label) -> Value | list[Value]:
    if field.is_open:
        return [*sorted(label)] if field.is_list else min(label, default=None)
    values = [field.values[index] for index in sorted(label)]
    return values if field.label_counts else values[0]


def as_label(field: Field, value: Value | list[Value]) -> Label:
    values = value if isinstance(value, list) else [value]
    if field.is_open:
        return frozenset(as_text(own).strip() for own in values if own is not None)
    return frozenset(map(field.find, values))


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
        raise FileError(f"{row.place}: {problem}")
    return Labels(by_field, is_complete)


class _Column:
    def __init__(self, field: Field, name: str, source: Source) -> None:
        self._field, self._name, self._table = field, name, source.table
        # What a null cell stands for. In a sheet or in pandas, it is only an empty one.
        self._null = "" if source.file.format.kind in ("xlsx", "pandas") else None
        self._exact = {key: index for index, key in enumerate(field.keys)}
        self._loose: dict[Hashable, set[int]] = defaultdict(set)
        for index, (key, value) in enumerate(zip(field.keys, field.values, strict=True)):
            for spelling in (
                _loosen(key),
                *(_BOOLEAN_SPELLINGS[value] if isinstance(value, bool) else ()),
            ):
                self._loose[spelling].add(index)
        if field.is_open and field.allows_null:
            self._exact["null"] = 0
        self._class_names = self._choose_class_names()
        self._first_blank, self._has_labels = "", False

    def read(self, row: Row, exists: bool) -> Label | None:
        """`exists` is false if the row's other labels leave a dependent field no choices."""
        cell = self._read_cell(row, UNKNOWN if exists else "")
        text = as_text(cell)
        if not (exists or text.strip()):
            return frozenset([] if self._field.label_counts else [self._field.find(None)])
        if text not in self._exact:
            if not text.strip():
                self._first_blank = self._first_blank or row.place
            if text.strip() in ("", UNKNOWN) or (cell is None and "null" not in self._exact):
                return None
        self._has_labels = True
        if self._field.is_open:
            return self._read_texts(text)
        parts = self._split(text) if self._field.label_counts else [self._unwrap(text, row.place)]
        return frozenset(self._find(part, row.place) for part in parts)

    def check_blanks(self) -> None:
        nothing = "[]" if self._field.is_list else "null" if self._field.allows_null else ""
        if nothing and self._first_blank and self._has_labels:
            raise FileError(
                f"{self._first_blank}: {quote(self._name)} is empty, which could mean"
                f" {nothing} or no label. Write the text {nothing}, or {UNKNOWN} for no label."
            )

    def _read_texts(self, text: str) -> Label:
        """A list of spans must be in brackets, as a span may hold any separator."""
        items = read_items(text) if self._field.is_list else None
        texts = [] if text in self._exact else [text] if items is None else items
        return frozenset(re.sub(f"^'(?={FORMULA_START})", "", own.strip()) for own in texts)

    def _choose_class_names(self) -> list[str]:
        """Their numbers stand for them where the schema has those, and none of their names."""
        names = read_class_names(self._table, self._name)
        numbers = [str(number) for number in range(len(names))]
        is_numbered = all(map(self._match, numbers)) and not any(map(self._match, names))
        return numbers if is_numbered else names

    def _read_cell(self, row: Row, default: str) -> object:
        cell = self._table.gather(row.cells).get(self._name, default)
        if self._name in self._table.repeats and len(cell) < 2:
            # Repeated columns with one entry or none say what a single column would.
            cell = cell[0] if cell else ""
        try:
            cell = read_cell(cell)
        except ContextError as error:
            raise FileError(f"{row.place}: {quote(self._name)} {error}") from None
        if self._class_names:
            cell = name_classes(cell, self._class_names)
        return self._null if cell is None else cell

    def _unwrap(self, text: str, place: str) -> str:
        """The one label of a field that is no list."""
        items = None if self._match(text) else read_items(text)
        if items and len(items) > 1:
            raise FileError(
                f"{place}: {quote(self._name)} has {quote_first(items)}, but takes one value"
            )
        return items[0] if items else text

    def _split(self, text: str) -> list[str]:
        """In the first way that gives only known labels, or else in the likeliest way."""
        if text in self._exact:
            return [text]
        splits = list(propose_splits(text))
        return next((parts for parts in splits if all(map(self._match, parts))), splits[0])

    def _match(self, text: str) -> set[int] | None:
        if text in self._exact:
            return {self._exact[text]}
        # `treeserve decide` puts the apostrophe before what looks like a formula.
        return self._loose.get(_loosen(text)) or self._loose.get(_loosen(text.removeprefix("'")))

    def _find(self, text: str, place: str) -> int:
        if (matches := self._match(text)) and len(matches) == 1:
            return min(matches)
        keys = [self._field.keys[n] for n in sorted(matches)] if matches else self._field.keys
        listed = quote_first(keys)
        problem = "could be any of" if matches else "is none of"
        raise FileError(f"{place}: {quote(self._name)} has {quote(text)}, which {problem} {listed}")


def _loosen(text: str) -> Hashable:
    """Without what spreadsheets change: case, spaces and the way that a number is written."""
    text = text.strip().casefold()
    # 1,000 is left alone, as it could be one or a thousand.
    if re.fullmatch(r"[+-]?\d+(\.\d+|,\d\d?)?", text):
        return float(text.replace(",", "."))
    return text
