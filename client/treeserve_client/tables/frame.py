"""A caller's table in memory, whichever library it is from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_float
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from treeserve_client.wire.errors import quote

_FLOAT32_NAMES = ("float32", "Float32", "float", "float[pyarrow]")


class ColumnType(NamedTuple):
    item: type[bool | int | float | str]
    is_list: bool = False
    keys: Sequence[str] = ()
    """If it has any, each cell is an object with an item under each."""


class Column(NamedTuple):
    type: ColumnType
    cells: list[Any]


class Frame(Protocol):
    library: ClassVar[str]
    table: Any
    """In its own library's type. It is never changed."""
    columns: list[str]

    def __len__(self) -> int:
        return len(self.table)

    def read_rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """The cells of these columns."""

    def take(self, positions: Sequence[int]) -> Self: ...

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        """They come last, and replace any of the same names."""


def check_unique(columns: Sequence[str], names: Iterable[str]) -> None:
    if repeated := [name for name in names if columns.count(name) > 1]:
        raise ValueError(f"the table has several columns named {quote(repeated[0])}")


def respell_floats(
    rows: Iterable[dict[str, Any]], names: Sequence[str], types: Iterable[object]
) -> Iterator[dict[str, Any]]:
    """As a file's are read. pandas and polars widen a 32-bit 19.99 to 19.989999771118164."""
    narrow = [name for name, own in zip(names, types, strict=True) if str(own) in _FLOAT32_NAMES]
    for row in rows:
        yield row | {name: _shorten(row[name]) for name in narrow if isinstance(row[name], float)}


def _shorten(number: float) -> float:
    """With the fewest digits that give the same 32-bit float."""
    spellings = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((own for own in spellings if c_float(own).value == number), number)
