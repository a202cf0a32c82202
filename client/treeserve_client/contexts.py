"""From one of a caller's items to a context, as a request holds it."""

from typing import Any

from treeserve_client.images import ImageSource
from treeserve_client.values import to_plain, unwrap
from treeserve_client.wire.contexts import Context, ContextError, make_image_part, write_record
from treeserve_client.wire.limits import MAX_IMAGES


def to_context(item: object) -> Context:
    """Raises `ContextError`."""
    value = to_plain(item)
    if value is None:
        raise ContextError("is missing")
    num_images = _count_images(value)
    if num_images > MAX_IMAGES:
        raise ContextError(f"has {num_images} images; the limit is {MAX_IMAGES}")
    if isinstance(value, str) and isinstance(unwrap(item), str):  # and not a date, say
        return value
    if isinstance(value, dict) and not num_images:
        return value
    if isinstance(value, dict):
        value = [piece for key, own in value.items() for piece in _split_field(key, own)]
    if not isinstance(value, list | ImageSource):
        raise ContextError(
            f"is of type {type(item).__name__}, not a string, a record, a chat or an image"
        )
    entries = _write_entries(value)
    if _count_images(entries):
        raise ContextError("has an image nested too deep; put it in a list or in a record's field")
    return entries


def _count_images(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_images, value.values() if isinstance(value, dict) else value))
    return isinstance(value, ImageSource)


def _split_field(key: str, value: Any) -> list[Any]:
    """Its line of the record, or its key and then its images."""
    if not _count_images(value):
        return [write_record({key: value})]
    return [f"{key}:", *_as_list(value)]


def _write_entries(entries: Any) -> list[dict[str, Any]]:
    """Messages, or content parts. A missing one is left out, as of a row without its photo."""
    return [_write_entry(entry) for entry in _as_list(entries) if entry is not None]


def _write_entry(entry: Any) -> dict[str, Any]:
    if isinstance(entry, str):
        return {"type": "text", "text": entry}
    if isinstance(entry, ImageSource):
        return make_image_part(entry.read())
    if not isinstance(entry, dict):
        raise ContextError(
            f"is a list with an item of type {type(entry).__name__}. A list holds messages, or"
            " texts and images; give a row with its columns' names, as a dict"
        )
    if isinstance(content := entry.get("content"), list | ImageSource):
        return entry | {"content": _write_entries(content)}
    return entry


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
