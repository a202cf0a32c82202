"""From what a caller gives as a table, to the sources that it stands for."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from treeserve.files.memory import InputFrame
from treeserve.files.source import Sources
from treeserve.files.table import ReadOptions
from treeserve_client.tables.libraries import find_frame
from treeserve_client.wire.errors import InvalidRequestError


def is_table(given: object) -> bool:
    return isinstance(given, str | PathLike) or find_frame(given) is not None


def open_sources(
    given: object, reading: ReadOptions, label_columns: Sequence[str], name: str = "the table"
) -> Sources:
    """Of a table, a path, or a list of those. Raises `FileError`."""

    def locate(table: object, name: str) -> Path | InputFrame:
        if isinstance(table, str | PathLike):
            return Path(table)
        if (frame := find_frame(table)) is None:
            kinds = "a DataFrame of pandas or polars, a Table of pyarrow, or a path"
            raise TypeError(f"{name} must be {kinds}, but is of type {type(table).__name__}")
        return InputFrame(frame, name, label_columns)

    if not isinstance(given, list | tuple):
        return Sources([locate(given, name)], reading)
    if not given:
        raise InvalidRequestError("the list of tables is empty")
    return Sources([locate(table, f"table {n}") for n, table in enumerate(given)], reading)
