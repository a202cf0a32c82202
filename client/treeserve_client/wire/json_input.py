"""JSON as callers send it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from treeserve_client.wire.errors import InvalidRequestError, quote
from treeserve_client.wire.limits import MAX_CONTAINERS, MAX_NESTING

# One that never ends matches too, or each quote in it would start another search to the end.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def as_integer(value: object) -> object:
    """JSON has one kind of number, and some languages write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer: TypeAlias = Annotated[int, BeforeValidator(as_integer)]


def parse_json(body: bytes | bytearray, subject: str = "the body") -> Any:
    # A list takes 2 bytes to send, and 100 to hold. Few bodies need the second, slower count.
    if _has_too_many_brackets(body) and _has_too_many_brackets(_STRING.sub(b"", body)):
        raise InvalidRequestError(f"{subject} has more than {MAX_CONTAINERS:,} objects and lists")
    # Pydantic's own parser would fail a whole batch for half an emoji.
    try:
        return json.loads(body, object_pairs_hook=_refuse_repeated_keys)
    except RecursionError:
        raise InvalidRequestError(f"nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise InvalidRequestError(f"{subject} is not valid JSON: {error}") from None


def _has_too_many_brackets(text: bytes | bytearray) -> bool:
    return text.count(b"[") + text.count(b"{") > MAX_CONTAINERS


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidRequestError(f"the key {quote(key)} appears twice in one object")
    return members


def is_deeper(data: object, num_levels: int) -> bool:
    """Whether objects and lists are nested more than this deep."""
    return any(islice(_walk_levels(data), num_levels, None))


def count_values(data: object) -> int:
    """In its objects and lists, at any depth."""
    return sum(len(node) for level in _walk_levels(data) for node in level)


def _walk_levels(data: object) -> Iterator[list[Any]]:
    """The objects and lists at each depth."""
    level = [data] if isinstance(data, dict | list) else []
    while level:
        yield level
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
