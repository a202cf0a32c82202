import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Order(NamedTuple):
    """One of `total` orders in which options are listed. Profiles rely on these never changing."""

    number: int = 0
    total: int = 1

    def arrange(self, items: Sequence[Item]) -> list[Item]:
        """Evenly spaced rotations, each followed by its reverse."""
        shift = self.number // 2 * len(items) // ((self.total + 1) // 2)
        rotated = [*items[shift:], *items[:shift]]
        return rotated[::-1] if self.number % 2 else rotated


def scramble(*texts: str) -> bytes:
    """A key that sorts into an order which looks random, and is always the same."""
    return hashlib.sha256("\0".join(texts).encode()).digest()
