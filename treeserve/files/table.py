"""What every input format is read into."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treewire.errors import quote

DEFAULT_COLUMN = "text"


class FileError(Exception):
    """Its message is one line, for the user."""


class Row(NamedTuple):
    cells: dict[str, Any]
    line: int
    problem: str | None = None
    """Why its cells cannot be trusted."""


@dataclass(frozen=True)
class Table:
    read_rows: Callable[[], Iterator[Row]]
    """From the start, each time. Empty rows are left out."""
    columns: list[str]
    text_column: str
    separator: str | None
    """None for JSON Lines."""


def is_same_name(first: str, second: str) -> bool:
    return first.strip().casefold() == second.strip().casefold()


def find_column(columns: Sequence[str], name: str) -> str:
    """Letter case matters only where it tells two columns apart."""
    matches = [name] if name in columns else [c for c in columns if is_same_name(c, name)]
    if not matches:
        raise missing_column(name, columns)
    if len(matches) > 1:
        raise FileError(f"has several columns named {quote(name)}: {_list(matches)}")
    return matches[0]


def missing_column(name: str, seen: Iterable[str]) -> FileError:
    return FileError(f"has no column named {quote(name)}, but {_list(seen)}. Choose with --column.")


def _list(names: Iterable[str]) -> str:
    return ", ".join([quote(name, 40) for name in names][:12]) or "is empty"
