"""The texts of a context as its sender wrote them, and their words and sentences.

Offsets count code points.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import regex

from treeserve_client.wire.contexts import Context, mend_surrogates, write_value
from treeserve_client.wire.response import Source

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# A run of letters and digits, or else one character as a reader sees it, such as a whole emoji.
_UNIT = regex.compile(
    rf"(?P<word>(?:(?!{_UNSPACED})(?=\w)\X)+)|(?P<sign>(?={_UNSPACED})\X)|(?=\S)\X"
)
# Where words have no spaces, about this many characters make one.
_SIGNS_PER_WORD = 2
_ABBREVIATIONS = r"\p{Lu}|\p{L}\.\p{L}|Mrs?|Ms|Dr|Prof|St|Mt|No|Nr|vs|ca?|[Ff]ig|Sec|Art"
_SENTENCE_GAP = regex.compile(
    rf"""(?<=[.!?…؟।]["'”’»)\]]{{0,3}})(?<!\b(?:{_ABBREVIATIONS})\.)\s++(?!\p{{Ll}})"""  # noqa: RUF001
    r"|(?<=[。！？][」』”）]{0,3})(?![。！？」』”）])\s*+"  # noqa: RUF001
    # A line may only have been wrapped.
    r"|\n\s*+(?!\p{Ll})|\n[^\S\n]*+\n\s*+"
)
_NUMBERING = regex.compile(r"(?:\d++\.)++")


class Passage(NamedTuple):
    source: Source | None
    """None if the context is a plain text."""
    text: str


class Stretch(NamedTuple):
    passage: Passage
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.passage.text[self.start : self.end]

    def overlaps(self, other: "Stretch") -> bool:
        is_near = self.start < other.end and other.start < self.end
        return is_near and self.passage.source == other.passage.source


class Unit(NamedTuple):
    """The least that a span can hold."""

    start: int
    end: int
    num_words: float


def list_passages(context: Context) -> list[Passage]:
    """A record's values, or the texts of a list's messages or parts. None is blank."""
    texts: list[tuple[Source | None, str]]
    if isinstance(context, str):
        texts = [(None, context)]
    elif isinstance(context, dict):
        texts = [(key, write_value(value)) for key, value in context.items()]
    else:
        texts = [(number, _read_entry(entry)) for number, entry in enumerate(context)]
    return [Passage(source, mend_surrogates(text)) for source, text in texts if text.strip()]


def list_units(text: str) -> list[Unit]:
    weights = {"word": 1, "sign": 1 / _SIGNS_PER_WORD, None: 0}
    return [
        Unit(match.start(), match.end(), weights[match.lastgroup]) for match in _UNIT.finditer(text)
    ]


def find_sentences(passage: Passage) -> Iterator[Stretch]:
    text, start = passage.text, 0
    ends = (gap.end() for gap in _SENTENCE_GAP.finditer(text))
    for end in [*ends, len(text)]:
        own = text[start:end].strip()
        if end < len(text) and _NUMBERING.fullmatch(own):
            continue
        if own:
            first = text.index(own[0], start)
            yield Stretch(passage, first, first + len(own))
        start = end


def _read_entry(entry: Mapping[str, Any]) -> str:
    content = entry.get("content") if "role" in entry else [entry]
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part["text"] for part in content if part.get("type") == "text")
