"""Cuts a stream into groups that are small enough to hold."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def group_by_size(
    items: Iterable[Item], measure: Callable[[Item], int], size: int, max_items: int | None = None
) -> Iterator[list[Item]]:
    """A group ends with the item that brings it to `size`, or to `max_items`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        total += measure(item)
        if total >= size or len(group) == max_items:
            yield group
            group, total = [], 0
    if group:
        yield group
