"""The items of a caller's collection, which may be a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from pydantic import BaseModel

from treeserve_client.images import ImageSource
from treeserve_client.tables.libraries import find_frame
from treeserve_client.values import unwrap

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class ArrowTable(Protocol):
    """Unlike a DataFrame, it is no `Iterable`."""

    def to_pylist(self) -> list[Any]: ...


def iter_items(texts: Any) -> Iterator[object]:
    """Raises `TypeError` at once for one context that would be misread as several."""
    if (frame := find_frame(texts)) is not None:
        return frame.read_rows(frame.columns)
    if lone := _name_lone_context(texts):
        raise TypeError(
            f"texts must be several contexts, but is {lone}; put a single one in a list"
        )
    items: Iterator[object] = iter(texts)
    return items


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
