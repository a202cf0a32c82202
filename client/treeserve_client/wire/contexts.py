"""What a context may be, and the text that the model reads for it.

Profiles rest on that text, so it never changes.
"""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from treeserve_client.wire.errors import quote
from treeserve_client.wire.limits import MAX_IMAGE_BYTES

Context: TypeAlias = str | dict[str, Any] | list[dict[str, Any]]
"""A text, a record, a list of chat messages, or a list of OpenAI's content parts."""

_TEXT_PARTS = ("text", "refusal")


class ImageUrl(NamedTuple):
    url: str


Piece: TypeAlias = str | ImageUrl


class ContextError(ValueError):
    """Its message reads on from the context's name."""


def list_pieces(context: Context) -> list[Piece]:
    """Its texts and images, in order. A context with no image is one text."""
    if isinstance(context, str):
        found: Iterator[Piece] = iter([context])
    elif isinstance(context, dict):
        found = iter([write_record(context)])
    elif _is_chat(context):
        found = _read_chat(context)
    else:
        found = _read_parts(context, "")
    if not (pieces := join_texts(found)):
        raise ContextError("is empty")
    return [mend_surrogates(piece) if isinstance(piece, str) else piece for piece in pieces]


def read_context(context: Context) -> list[Piece]:
    """The pieces of one that is to be decided on. Unlike an example, it may not be blank."""
    pieces = list_pieces(context)
    if _is_blank(context):
        raise ContextError("is empty")
    return pieces


def join_texts(pieces: Iterable[Piece]) -> list[Piece]:
    """With one text between two images, or none."""
    joined: list[Piece] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        own = list(run)
        joined += ["".join(map(str, own))] if is_text else own
    return [piece for piece in joined if piece]


def write_text(context: Context) -> str:
    """Of a context that may hold no image."""
    first, *others = list_pieces(context)
    if others or not isinstance(first, str):
        raise ContextError("has an image")
    return first


def measure(context: Context) -> int:
    """About how many characters it takes in a request."""
    return len(context if isinstance(context, str) else repr(context))


def write_record(record: Mapping[str, Any]) -> str:
    """A line for each key. A number reads the same whether a file held it as one or as text."""
    lines = (f"{key}: {write_value(value)}".rstrip() for key, value in record.items())
    return "\n".join(map(_indent, lines))


def write_value(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise ContextError(f"holds {quote(value)}, which is not JSON") from None


def check_image_size(num_bytes: int, name: str = "an image") -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise ContextError(f"has {name} of {num_bytes:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")


def make_image_part(data: bytes) -> dict[str, Any]:
    """The server tells the format from the bytes."""
    url = f"data:application/octet-stream;base64,{b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def mend_surrogates(text: str) -> str:
    """Half an emoji, left where a client cut a string, becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_blank_value(value: object) -> bool:
    """Whether a text, a record or one of its values holds nothing but whitespace."""
    if isinstance(value, dict):
        return all(map(is_blank_value, value.values()))
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _is_chat(entries: list[dict[str, Any]]) -> bool:
    return any("role" in entry for entry in entries)


def _is_blank(context: Context) -> bool:
    """Whether it holds only whitespace, apart from its keys and speakers."""
    if not isinstance(context, list):
        return is_blank_value(context)
    if _is_chat(context):
        pieces: Iterable[Piece] = (p for message in context for p in _read_message(message, ""))
    else:
        pieces = _read_parts(context, "")
    return all(isinstance(piece, str) and not piece.strip() for piece in pieces)


def _indent(text: str) -> str:
    """So that no line of a value can pass for the next key, or the next speaker."""
    return "\n  ".join(text.splitlines())


def _read_chat(messages: list[dict[str, Any]]) -> Iterator[Piece]:
    for number, message in enumerate(messages):
        role, name = message.get("role"), write_value(message.get("name"))
        if not (role and isinstance(role, str)):
            raise ContextError(f"has no role in message {number}")
        speaker = f"{role} ({name})" if name else role
        pieces = [f"{speaker}: ", *_read_message(message, f" in message {number}")]
        yield "\n" if number else ""
        # The dot keeps a last line break, which may stand before an image.
        yield from (_indent(f"{p}.")[:-1] if isinstance(p, str) else p for p in pieces)


def _read_message(message: Mapping[str, Any], where: str) -> Iterator[Piece]:
    content, calls = message.get("content"), message.get("tool_calls") or []
    if not isinstance(content, str | list | None) or not isinstance(calls, list):
        raise ContextError(f"has content or tool_calls of a wrong type{where}")
    parts = [*content] if isinstance(content, list) else []
    texts = [content if isinstance(content, str) else None, message.get("refusal")]
    texts += map(_write_call, [*calls, *filter(None, [message.get("function_call")])])
    return _read_parts(parts + [{"type": "text", "text": text} for text in texts if text], where)


def _write_call(call: object) -> str:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not (isinstance(function, dict) and "name" in function):
        return write_value(call)
    return f"{write_value(function['name'])}({write_value(function.get('arguments'))})"


def _read_parts(parts: list[Any], where: str) -> Iterator[Piece]:
    for number, part in enumerate(parts):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in (*_TEXT_PARTS, "image_url"):
            raise ContextError(
                f"has a part of type {quote(kind)}{where}. A list holds either messages, which"
                " have a role, or parts of type text or image_url"
            )
        value = part.get(kind)
        if kind == "image_url" and isinstance(value, dict):
            value = value.get("url")
        if not isinstance(value, str):
            raise ContextError(f"has a part of type {kind} without its {kind}{where}")
        yield "\n" if number else ""
        yield value if kind in _TEXT_PARTS else ImageUrl(value)
