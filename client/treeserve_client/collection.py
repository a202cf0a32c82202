"""The items of a caller's collection, which may be a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from ctypes import c_float
from typing import Any, Protocol

from pydantic import BaseModel

from treeserve_client.images import ImageSource
from treeserve_client.values import unwrap
from treeserve_client.wire.errors import quote

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SLICE_ROWS = 256
_FLOAT32_NAMES = ("float32", "Float32", "float", "float[pyarrow]")


class ArrowTable(Protocol):
    """Unlike a DataFrame, it is no `Iterable`."""

    def to_pylist(self) -> list[Any]: ...


def iter_items(texts: Any) -> Iterator[object]:
    """Raises `TypeError` at once for one context that would be misread as several."""
    # By the class, as a DataFrame's columns pass for its attributes.
    kind = type(texts)
    if hasattr(kind, "itertuples"):  # pandas
        _check_columns(names := [*map(str, texts.columns)])
        rows = (dict(zip(names, row, strict=True)) for row in texts.itertuples(False, None))
        return _respell_floats(rows, names, texts.dtypes)
    if hasattr(kind, "iter_rows") and hasattr(kind, "height"):  # polars
        return _respell_floats(texts.iter_rows(named=True), texts.columns, texts.dtypes)
    if hasattr(kind, "to_pylist") and hasattr(kind, "num_rows"):  # pyarrow
        _check_columns(texts.column_names)
        starts = range(0, texts.num_rows, _SLICE_ROWS)
        slices = (texts.slice(start, _SLICE_ROWS) for start in starts)
        rows = (row for own in slices for row in own.to_pylist(maps_as_pydicts="lossy"))
        return _respell_floats(rows, texts.column_names, texts.schema.types)
    if lone := _name_lone_context(texts):
        raise TypeError(
            f"texts must be several contexts, but is {lone}; put a single one in a list"
        )
    items: Iterator[object] = iter(texts)
    return items


def _respell_floats(
    rows: Iterable[dict[str, Any]], names: Sequence[str], types: Iterable[object]
) -> Iterator[dict[str, Any]]:
    """As a file's are read. These libraries widen a 32-bit 19.99 to 19.989999771118164."""
    narrow = [name for name, own in zip(names, types, strict=True) if str(own) in _FLOAT32_NAMES]
    for row in rows:
        yield row | {name: _shorten(row[name]) for name in narrow if isinstance(row[name], float)}


def _shorten(number: float) -> float:
    """With the fewest digits that give the same 32-bit float."""
    spellings = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((own for own in spellings if c_float(own).value == number), number)


def _check_columns(names: Sequence[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the table has several columns named {quote(repeated[0])}")


def _name_lone_context(texts: Any) -> str | None:
    if isinstance(texts, str):
        return "a string"
    if isinstance(texts, bytes | bytearray | memoryview):
        return "bytes"
    if isinstance(texts, ImageSource):
        return "an image"
    if _is_record(texts):
        return "a record"
    if isinstance(texts, Collection) and len(texts):
        if all(_is_message(unwrap(item)) for item in texts):
            return "a chat"
        if all(_is_part(item) for item in texts):
            return "a list of content parts"
    return None


def _is_record(texts: object) -> bool:
    """Keys prove nothing, as a Series and a query's result have them too."""
    if isinstance(texts, BaseModel):
        return type(texts).__iter__ is BaseModel.__iter__
    is_row = isinstance(texts, Sequence) or not isinstance(texts, Iterable)
    return isinstance(unwrap(texts) if is_row else texts, Mapping)


def _is_message(item: object) -> bool:
    """A record may well have a role, but hardly one of these together with content."""
    if not (isinstance(item, Mapping) and item.keys() & {"content", "tool_calls"}):
        return False
    return isinstance(role := item.get("role"), str) and role in _ROLES


def _is_part(item: object) -> bool:
    return isinstance(item, Mapping) and any(
        item.keys() == {"type", kind} and str(item["type"]) == kind
        for kind in ("text", "image_url")
    )
