"""JSON Lines, and a JSON document that holds rows."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from treeserve.files.inputs import InputFile
from treeserve.files.json_shapes import find_rows
from treeserve.files.table import FileError, ReadOptions, Row, Table
from treeserve_client.tables.cells import CellPath
from treeserve_client.wire.limits import MAX_BODY_BYTES

MAX_DOCUMENT_CHARACTERS = 2**28
_MAX_KEYS = 10_000
_NOT_AN_OBJECT = "is not a JSON object"


def open_json(file: InputFile, options: ReadOptions) -> Table:
    is_lines = _has_json_lines(file, options.encoding)
    return _open_lines(file, options) if is_lines else _open_document(file, options)


def _open_lines(file: InputFile, options: ReadOptions) -> Table:
    def read_rows(column: str) -> Iterator[Row]:
        for number, line in enumerate(file.read_lines(options.encoding), 1):
            if isinstance(cells := _parse_line(line), dict):
                yield Row(cells, number)
            elif line.strip():
                yield Row({column: line.rstrip("\r\n")}, number, _NOT_AN_OBJECT)

    return _make_table(read_rows, options, "line")


def _open_document(file: InputFile, options: ReadOptions) -> Table:
    items, names = find_rows(_load(file, options.encoding), options.key_column, options.sheet)

    def read_rows(column: str) -> Iterator[Row]:
        for number, item in enumerate(items, 1):
            if isinstance(item, dict):
                yield Row(item, number, None, "row")
            else:
                yield Row({column: item}, number, _NOT_AN_OBJECT, "row")

    table = _make_table(read_rows, options, "row")
    header = [names.get(column, column) for column in table.columns]
    return replace(table, header=header) if names else table


def _make_table(
    read_rows: Callable[[str], Iterator[Row]], options: ReadOptions, unit: str
) -> Table:
    """`read_rows` keeps what is not an object whole, in the column that it is given."""
    keys: dict[str, None] = {}
    for row in islice(read_rows(""), options.limit):
        keys |= {} if row.problem else dict.fromkeys(row.cells)
        if len(keys) > _MAX_KEYS:
            raise FileError(f"has more than {_MAX_KEYS:,} different keys")
    if not keys:
        raise FileError(f"has no {unit} that is a JSON object")
    column = CellPath.find(list(keys), options.key_column).column
    return Table(partial(read_rows, column), list(keys), None)


def _has_json_lines(file: InputFile, encoding: str) -> bool:
    """Spark and Hugging Face's datasets name them .json, and others name an array .jsonl."""
    with file.open_text(encoding) as text:
        lines = filter(str.strip, iter(partial(text.readline, MAX_BODY_BYTES), ""))
        first, second = next(lines, ""), next(lines, "")
    if not first:
        raise FileError("is empty")
    if file.format.kind == "jsonl":
        return not (first.strip() == "[" or (first.startswith("[") and not second))
    return bool(second) and isinstance(_parse_line(first), dict)


def _parse_line(line: str) -> object:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _load(file: InputFile, encoding: str) -> Any:
    with file.open_text(encoding) as text:
        document = text.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(document) > MAX_DOCUMENT_CHARACTERS:
        raise FileError(
            f"is over {MAX_DOCUMENT_CHARACTERS:,} characters long. Save it as JSON Lines or"
            " Parquet, which have no limit."
        )
    try:
        return _DECODER.decode(document)
    except (ValueError, RecursionError) as error:
        raise FileError(f"is not valid JSON: {error}") from None


def _gather_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A database writes a key twice for a join. Its values become one list, and none is lost."""
    if len(members := dict(pairs)) == len(pairs):
        return members
    values = defaultdict(list)
    for key, value in pairs:
        values[key].append(value)
    return {key: own if len(own) > 1 else own[0] for key, own in values.items()}


_DECODER = json.JSONDecoder(object_pairs_hook=_gather_repeated_keys)
