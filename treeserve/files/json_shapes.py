"""The ways in which one JSON document holds a table: an array, a wrapper, or pandas' orients."""

from collections.abc import Iterable
from typing import Any

from treeserve.files.header import name_columns
from treeserve.files.table import Cells, FileError
from treeserve_client.tables.cells import CellPath, MissingColumnError, is_same_name
from treeserve_client.tables.row_context import DEFAULT_COLUMN, is_chat_or_parts
from treeserve_client.wire.errors import quote, quote_first

_INDEX = "index"


def find_rows(document: Any, column: str, key: str | None) -> tuple[list[Any], dict[str, str]]:
    """Those that have `column`, and each column's name as a header wrote it.

    `key` chooses among an object's arrays.
    """
    if not (isinstance(document, dict) and _is_split(document)):
        return _find_objects(document, column, key), {}
    names = list(map(str, document["columns"]))
    columns = name_columns(names)
    rows = [dict(zip(columns, cells, strict=True)) for cells in document["data"]]
    return _keep_index(document.get("index", []), rows), dict(zip(columns, names, strict=True))


def _find_objects(document: Any, column: str, key: str | None) -> list[Any]:
    if isinstance(document, list):
        return _read_array(document)
    if not isinstance(document, dict):
        raise FileError("holds neither an array nor an object")
    arrays = {name: value for name, value in document.items() if isinstance(value, list)}
    if key is not None:
        if key not in arrays:
            raise FileError(f"has no array named {quote(key)}, but {quote_first([*arrays])}")
        return _read_array(arrays[key], key if is_same_name(key, column) else DEFAULT_COLUMN)
    tables = [name for name, items in arrays.items() if _has(_list_keys(items), column)]
    if _has(document, column):
        if _is_columnar(document):
            return _read_columns(document)
        tables += [
            n for n, own in arrays.items() if is_same_name(n, column) and not is_chat_or_parts(own)
        ]
        if tables:
            raise FileError(
                f"could be one row, or hold the rows in {quote(tables[0])}. Put it in [ ] for the"
                " one, or give that key as --sheet for the other."
            )
        return [document]
    if len(tables) > 1:
        raise FileError(f"has rows in each of {quote_first(tables)}. Choose with --sheet.")
    if tables or len(arrays) == 1:
        return _read_array(arrays[(tables or [*arrays])[0]])
    values = list(document.values())
    is_by_row = all(isinstance(value, dict) for value in values)
    if is_by_row and _has(_list_keys(values), column):
        return _keep_index(list(document), values)
    raise MissingColumnError.among(document, column)


def _read_array(items: list[Any], column: str = DEFAULT_COLUMN) -> list[Any]:
    """Without any object, each item is a context: a text, or a chat."""
    if any(isinstance(item, dict) for item in items):
        return items
    if any(isinstance(item, list) and item and not _list_keys(item) for item in items):
        raise FileError("has arrays for rows, and so no names for its columns. Save objects.")
    return [{column: item} for item in items]


def _is_split(document: Cells) -> bool:
    names, rows = document.get("columns"), document.get("data")
    if not (isinstance(names, list) and isinstance(rows, list)):
        return False
    return all(isinstance(row, list) and len(row) == len(names) for row in rows)


def _is_columnar(document: Cells) -> bool:
    """Whether each value is a column, and not a cell of the only row."""
    first, *others = columns = document.values()
    if all(isinstance(own, list) and len(own) == len(first) for own in columns):
        return not any(map(_is_chat, columns))
    if all(isinstance(own, dict) and own.keys() == first.keys() for own in columns):
        return bool(others) or all(map(str.isdecimal, first))
    return False


def _is_chat(items: list[Any]) -> bool:
    return {"role", "content"} <= set(_list_keys(items))


def _read_columns(document: Cells) -> list[Cells]:
    first = next(iter(document.values()))
    labels = list(first if isinstance(first, dict) else range(len(first)))
    return _keep_index(labels, [{name: own[n] for name, own in document.items()} for n in labels])


def _keep_index(labels: Any, rows: list[Cells]) -> list[Cells]:
    """As a column, unless it only counts the rows."""
    if not isinstance(labels, list) or len(labels) != len(rows):
        return rows
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return rows
    name, taken = _INDEX, _list_keys(rows)
    while name in taken:
        name = f"_{name}"
    return [{name: label} | row for label, row in zip(labels, rows, strict=True)]


def _list_keys(items: list[Any]) -> list[str]:
    return list({key: None for item in items if isinstance(item, dict) for key in item})


def _has(keys: Iterable[str], column: str) -> bool:
    try:
        CellPath.find(list(keys), column)
    except MissingColumnError:
        return False
    return True
