"""Opens CSV, JSON Lines or plain text, by the file's suffix."""

import codecs
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from treeserve.files.delimited import ReadLines, open_delimited
from treeserve.files.table import DEFAULT_COLUMN, FileError, Row, Table, find_column
from treewire.errors import quote
from treewire.limits import MAX_BODY_BYTES

JSON_SUFFIXES = (".jsonl", ".ndjson")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_MAX_KEYS = 10_000


def open_table(path: Path, column: str | None, encoding: str) -> Table:
    """Raises `FileError`, as reading its rows may."""
    read_lines, suffix = partial(_read_lines, path, encoding), path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _open_json_lines(read_lines, column or DEFAULT_COLUMN)
    # Excel saves its tab-separated "Text" as .txt.
    if suffix in _DELIMITED_SUFFIXES or (suffix == ".txt" and column):
        return open_delimited(read_lines, column or DEFAULT_COLUMN)
    if suffix == ".txt":
        return Table(partial(_read_texts, read_lines), [DEFAULT_COLUMN], DEFAULT_COLUMN, ",")
    raise FileError("must be saved as .csv, .tsv, .jsonl or .txt")


def _read_lines(path: Path, encoding: str) -> Iterator[str]:
    hint = "Save it as UTF-8, or give --encoding (Excel's are cp1252 and utf-16)."
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with path.open(encoding=codec, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_BODY_BYTES), ""), 1):
                if len(line) == MAX_BODY_BYTES:
                    raise FileError(f"line {number} is over {MAX_BODY_BYTES:,} characters long")
                if number == 1 and "\0" in line:
                    raise FileError(f"is not {encoding} text. {hint}")
                yield line
    except UnicodeError:
        raise FileError(f"is not {encoding} text. {hint}") from None
    except LookupError:
        raise FileError(f"cannot be read as {quote(encoding)}, which is no text encoding") from None


def _read_texts(read_lines: ReadLines) -> Iterator[Row]:
    for number, line in enumerate(read_lines(), 1):
        if number == 1 and "\t" in line.strip():
            raise FileError("begins with a tab in its line, as a table does. Choose with --column.")
        if line.strip():
            yield Row({DEFAULT_COLUMN: line.rstrip("\r\n")}, number)


def _open_json_lines(read_lines: ReadLines, column: str) -> Table:
    def read_rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(), 1):
            if line.strip():
                yield _parse_line(line, number, column)

    keys: dict[str, None] = {}
    for row in read_rows():
        keys |= {} if row.problem else dict.fromkeys(row.cells)
        if len(keys) > _MAX_KEYS:
            raise FileError(f"has more than {_MAX_KEYS:,} different keys")
    if not keys:
        raise FileError("has no line that is a JSON object")
    column = find_column(list(keys), column)
    return Table(read_rows, list(keys), column, None)


def _parse_line(line: str, number: int, column: str) -> Row:
    """A bad line is kept whole, in the text's column."""
    try:
        cells = json.loads(line)
    except (ValueError, RecursionError):
        cells = None
    if isinstance(cells, dict):
        return Row(cells, number)
    return Row({column: line.rstrip("\r\n")}, number, "is not a JSON object")
