"""The stretches of a context that a span could be, and how to find one in two passes."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from decision.scoring.pointing.passages import Passage, Stretch, Unit, list_units
from tokentree.threads import with_checkpoints
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import quote

# A caller's pattern could take any time to match.
_MATCHING_S = 0.25
# The second pass reads on from every place of a head, so a commoner head is made longer.
_MAX_PLACES, _MAX_HEAD_UNITS = 3, 8
# Punctuation counts as no word, so it needs a bound of its own.
_MAX_UNITS_PER_WORD = 3
_MAX_CHARACTERS_PER_WORD = 64
_NO_STARTS = frozenset(".,;:!?)]}。，、；：！？")  # noqa: RUF001


class Start(NamedTuple):
    passage: Passage
    units: Sequence[Unit]
    first: int

    def reach(self, num_units: int) -> Stretch:
        last = self.units[self.first + num_units - 1]
        return Stretch(self.passage, self.units[self.first].start, last.end)

    def count_units(self, max_words: int, enough: int = sys.maxsize) -> int:
        """In the longest span from here."""
        units = self.units[self.first : self.first + min(enough, _MAX_UNITS_PER_WORD * max_words)]
        num_words, limit = 0.0, units[0].start + _MAX_CHARACTERS_PER_WORD * max(4, max_words)
        for count, unit in enumerate(units):
            num_words += unit.num_words
            if num_words > max_words or unit.end > limit:
                return count
        return len(units)


class Head(NamedTuple):
    """The first units of the spans that begin at some places."""

    starts: list[Start]
    num_units: int
    is_closed: bool
    """It stands only for the span that ends with it, as other heads go on from it."""

    @property
    def stretch(self) -> Stretch:
        return self.starts[0].reach(self.num_units)

    def list_spans(self, max_words: int) -> Iterator[Stretch]:
        if self.is_closed:
            yield self.stretch
            return
        # Only a text that repeats for longer than any head has more.
        for start in self.starts[:_MAX_PLACES]:
            yield from map(start.reach, range(self.num_units, start.count_units(max_words) + 1))

    def list_overruns(self, max_words: int) -> Iterator[Stretch]:
        """Each a unit too long. A model that would go on has not chosen the longest span."""
        for start in () if self.is_closed else self.starts[:_MAX_PLACES]:
            if start.first + (count := start.count_units(max_words)) < len(start.units):
                overrun = start.reach(count + 1)
                yield overrun._replace(end=min(overrun.end, start.reach(count).end + 16))


def list_heads(passages: Sequence[Passage], max_words: int) -> list[Head]:
    """Every span belongs to one of them."""
    starts = []
    for passage in passages:
        units = list_units(passage.text)
        firsts = (n for n, unit in enumerate(units) if passage.text[unit.start] not in _NO_STARTS)
        starts += [Start(passage, units, first) for first in firsts]
    return list(_split(starts, 1, max_words))


def _split(starts: Sequence[Start], num_units: int, max_words: int) -> Iterator[Head]:
    by_text = defaultdict(list)
    for start in with_checkpoints(starts):
        if num_units <= start.count_units(max_words, num_units):
            by_text[start.reach(num_units).text].append(start)
    for group in by_text.values():
        is_common = len(group) > _MAX_PLACES and num_units < _MAX_HEAD_UNITS
        yield Head(group, num_units, is_common)
        if is_common:
            yield from _split(group, num_units + 1, max_words)


def list_matches(
    passages: Sequence[Passage], pattern: str, max_words: int, limit: int
) -> list[Stretch]:
    """The first place of each text that matches. Raises `ContextError`."""
    found: dict[str, Stretch] = {}
    deadline = time.thread_time() + _MATCHING_S
    try:
        for passage in passages:
            left_s = max(1e-3, deadline - time.thread_time())
            for match in regex.finditer(pattern, passage.text, timeout=left_s):
                if 0 < len(match[0].split()) <= max_words:
                    found.setdefault(match[0], Stretch(passage, *match.span()))
    except TimeoutError:
        raise ContextError(f"takes too long to search for the pattern {quote(pattern)}") from None
    if len(found) > limit:
        raise ContextError(
            f"has {len(found):,} matches of the pattern {quote(pattern)}; the limit is {limit:,}"
        )
    return list(found.values())
