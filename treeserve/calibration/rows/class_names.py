"""Hugging Face's datasets store a label as a number, and its name in the Parquet metadata."""

import json

from treeserve.calibration.rows.label_lists import UNKNOWN
from treeserve.files.table import Table

_NO_CLASS = -1


def read_class_names(table: Table, column: str) -> list[str]:
    """By number. Empty unless the column holds a `ClassLabel`, or a list of them."""
    metadata = (table.arrow.schema.metadata if table.arrow else None) or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
    except (LookupError, TypeError, ValueError, RecursionError):
        return []
    match feature:
        case [inner] | {"feature": inner}:
            feature = inner
    match feature:
        case {"_type": "ClassLabel", "names": [*names]}:
            return list(map(str, names))
    return []


def name_classes(cell: object, names: list[str]) -> object:
    """What is not a class's number stays as it is."""
    if cell == _NO_CLASS:
        return UNKNOWN
    if isinstance(cell, list):
        return [name_classes(item, names) for item in cell]
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else cell
