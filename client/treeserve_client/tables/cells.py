"""Finding a row's cells by name, and reading them alike whatever library or format gave them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from treeserve_client.values import to_plain, unwrap
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import InvalidRequestError, quote

ABSENT: Any = object()
"""What a path gives in a row that lacks it."""


def is_same_name(first: str, second: str) -> bool:
    return _fold(first) == _fold(second)


def find_column(columns: Sequence[str], name: str) -> str:
    """Letter case matters only where it tells two columns apart."""
    matches = [name] if name in columns else [c for c in columns if is_same_name(c, name)]
    if not matches:
        raise MissingColumnError.among(columns, name)
    if len(matches) > 1:
        raise InvalidRequestError(f"has several columns named {quote(name)}: {_list(matches)}")
    return matches[0]


class MissingColumnError(InvalidRequestError):
    @classmethod
    def among(cls, columns: Iterable[str], name: str) -> Self:
        return cls(f"has no column named {quote(name)}, but {_list(columns)}")


class CellPath(NamedTuple):
    """A column, and then the keys and list indices that lead into its cell."""

    column: str
    keys: tuple[str, ...] = ()

    @classmethod
    def find(cls, columns: Sequence[str], name: str) -> Self:
        """Of `a.b.0` or `a.b[0]`. The column with the longest name wins."""
        starts = [name[: mark.start()] for mark in re.finditer(r"[.\[]", name)]
        for start in [name, *reversed(starts)]:
            if any(is_same_name(start, column) for column in columns):
                rest = re.sub(r"\[(-?\d+)\]", r".\1", name[len(start) :])
                if rest[:1] in ("", "."):
                    return cls(find_column(columns, start), tuple(rest.split(".")[1:]))
        raise MissingColumnError.among(columns, name)

    def read(self, cells: Mapping[str, Any]) -> Any:
        value, keys = cells.get(self.column, ABSENT), self.keys
        while keys:
            value, keys = _step_into(unwrap(value), keys)
        return value


def read_cell(cell: Any) -> Any:
    """As JSON, in the way that the client sends a value. Raises `ContextError`."""
    if not isinstance(cell, bytes):
        return None if cell is ABSENT else to_plain(cell)
    try:
        return cell.decode()  # some writers of Parquet do not mark a text as one
    except UnicodeDecodeError:
        raise ContextError("holds bytes that are not UTF-8") from None


def _fold(name: str) -> str:
    """macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def _step_into(value: Any, keys: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """Gives what is there, and the keys that are left. An object's own keys may have dots."""
    if isinstance(value, Mapping):
        for count in range(len(keys), 0, -1):
            if (key := ".".join(keys[:count])) in value:
                return value[key], keys[count:]
    is_indexed = isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", keys[0])
    if is_indexed and -len(value) <= int(keys[0]) < len(value):
        return value[int(keys[0])], keys[1:]
    return ABSENT, ()


def _list(names: Iterable[str]) -> str:
    return ", ".join([quote(name, 40) for name in names][:12]) or "is empty"
