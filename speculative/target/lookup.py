from collections.abc import Iterable

MATCH_LENGTHS = (2, 4, 8)
# Bounds the time of one search.
_MAX_DISTANCE = 32_768


class Lookup:
    """Guesses that a text goes on as it did the last time that it ended in the same tokens."""

    def __init__(self) -> None:
        self._text = ""
        """A character for each token, as Python searches strings quickly."""
        self._end = 0
        self.match_length = 0
        """The longest of `MATCH_LENGTHS` by which the text's end has occurred before, or 0."""

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += "".join(map(chr, tokens))
        text, self.match_length = self._text, 0
        for length in MATCH_LENGTHS:
            start = text.rfind(text[-length:], max(0, len(text) - _MAX_DISTANCE), -1)
            if start < 0:
                break
            self._end, self.match_length = start + length, length

    def propose(self, depth: int) -> list[int]:
        if not self.match_length:
            return []
        # A match that runs into the text's end is a cycle.
        following = self._text[self._end : self._end + depth]
        return list(map(ord, (following * depth)[:depth]))
