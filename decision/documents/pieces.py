"""Cuts a long context into pieces of its own shape, and places what is found in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from more_itertools import constrained_batches, map_reduce

from decision.prompt.encoder import Encoder
from decision.scoring.pointing.passages import Passage, Stretch, find_sentences, list_passages
from treeserve_client.wire.contexts import Context, ContextError, read_context, write_record
from treeserve_client.wire.errors import quote
from treeserve_client.wire.response import Source

# A piece begins with this share of its size from the end of the last.
_OVERLAP = 1 / 8
# A shorter paragraph, such as a heading, stays with the next.
_MIN_WINDOW_TOKENS = 80
# Of a longer sentence, so much is tokenised at once.
_BATCH_CHARACTERS = 2**16
# For a line's indent, a speaker's name, and tokens that differ where two sentences meet.
_TOKENS_PER_SENTENCE, _TOKENS_PER_LINE, _TOKENS_PER_MESSAGE = 1, 2, 6


class Sentence(NamedTuple):
    stretch: Stretch
    num_tokens: int
    begins_line: bool = False


@dataclass(frozen=True)
class Document:
    context: Context
    sentences: list[Sentence]
    num_repeated_tokens: int = 0
    """Of a record's other keys, which every piece has."""

    @classmethod
    def read(cls, context: Context, encoder: Encoder, max_tokens: int, kept: set[str]) -> Self:
        """Into sentences of up to `max_tokens`. Of a record, only the longest value not `kept`."""
        if not all(isinstance(piece, str) for piece in read_context(context)):
            return cls(context, [])  # with images, it is read whole
        passages, num_repeated = list_passages(context), 0
        if isinstance(context, dict):
            free = (own for own in passages if own.source not in kept)
            passages = sorted(free, key=lambda own: -len(own.text))[:1]
            others = {k: v for k, v in context.items() if k not in [p.source for p in passages]}
            text = write_record(others)
            num_repeated = len(encoder.encode(text[:_BATCH_CHARACTERS])) + len(
                text[_BATCH_CHARACTERS:]
            )
        sentences = [own for passage in passages for own in _measure(passage, encoder, max_tokens)]
        return cls(context, sentences, num_repeated)

    @property
    def num_tokens(self) -> int:
        return self.num_repeated_tokens + sum(own.num_tokens for own in self.sentences)

    def cut(self, max_tokens: int) -> list["Piece"]:
        """Raises `ContextError`."""
        if self.num_tokens <= max_tokens:
            return [Piece(self, self.sentences)]
        if 2 * self.num_repeated_tokens > max_tokens:
            longest = self.sentences[0].stretch.passage.source if self.sentences else None
            raise ContextError(
                f"has about {self.num_repeated_tokens:,} tokens outside {quote(longest)}, which"
                f" every piece must repeat. They may take half of a piece's {max_tokens:,}"
            )
        return Piece(self, self.sentences).cut(max_tokens - self.num_repeated_tokens)


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive sentences."""

    document: Document
    sentences: Sequence[Sentence]

    @property
    def is_whole(self) -> bool:
        return len(self.sentences) == len(self.document.sentences)

    @property
    def num_tokens(self) -> int:
        return self.document.num_repeated_tokens + sum(own.num_tokens for own in self.sentences)

    def cut(self, max_tokens: int) -> list["Piece"]:
        pieces, own, size = [], list[Sentence](), 0
        for sentence in self.sentences:
            if own and size + sentence.num_tokens > max_tokens:
                pieces.append(Piece(self.document, own))
                room = min(_OVERLAP * max_tokens, max_tokens - sentence.num_tokens)
                own = _take_last(own, room)
                size = sum(kept.num_tokens for kept in own)
            own.append(sentence)
            size += sentence.num_tokens
        return [*pieces, Piece(self.document, own)]

    def list_windows(self, max_tokens: int) -> list["Piece"]:
        """Its paragraphs, as a model is surest of a text that has one subject."""
        groups, size = [list[Sentence]()], 0
        for sentence in self.sentences:
            if sentence.begins_line and size >= _MIN_WINDOW_TOKENS:
                groups.append([])
                size = 0
            groups[-1].append(sentence)
            size += sentence.num_tokens
        return [own for group in groups for own in Piece(self.document, group).cut(max_tokens)]

    def write(self) -> Context:
        context = self.document.context
        if self.is_whole:
            return context
        stretches = self._join()
        if isinstance(context, str):
            return stretches[0].text
        if isinstance(context, dict):
            return context | {str(stretches[0].passage.source): stretches[0].text}
        return [_replace_text(context[int(own.passage.source or 0)], own.text) for own in stretches]

    def place(self, source: Source | None, start: int, end: int) -> Stretch:
        """From the piece's own offsets to the document's."""
        stretches = [] if self.is_whole else self._join()
        if stretches and isinstance(source, int):
            own: Stretch | None = stretches[source]
        else:
            own = next((own for own in stretches if own.passage.source == source), None)
        if own:
            return Stretch(own.passage, own.start + start, own.start + end)
        [passage] = [own for own in list_passages(self.document.context) if own.source == source]
        return Stretch(passage, start, end)

    def _join(self) -> list[Stretch]:
        """One for each passage."""
        groups = map_reduce((own.stretch for own in self.sentences), lambda own: own.passage.source)
        return [own[0]._replace(end=own[-1].end) for own in groups.values()]


def _measure(passage: Passage, encoder: Encoder, max_tokens: int) -> Iterator[Sentence]:
    parts = (
        own._replace(start=start, end=min(own.end, start + _BATCH_CHARACTERS))
        for own in find_sentences(passage)
        for start in range(own.start, own.end, _BATCH_CHARACTERS)
    )
    extra = _TOKENS_PER_MESSAGE if isinstance(passage.source, int) else 0
    previous_end = 0
    for batch in constrained_batches(parts, _BATCH_CHARACTERS, get_len=lambda s: s.end - s.start):
        # With the gap before it, which a piece holds too.
        starts = [previous_end, *(own.end for own in batch)]
        texts = [passage.text[start : own.end] for start, own in zip(starts, batch, strict=False)]
        for own, text, tokens in zip(batch, texts, encoder.encode_all(texts), strict=True):
            size = len(tokens) + _TOKENS_PER_SENTENCE + extra
            size += 0 if passage.source is None else _TOKENS_PER_LINE * text.count("\n")
            gap = text[: len(text) - len(own.text)]
            first, *others = (
                [Sentence(own, size)] if size <= max_tokens else _break_up(own, size, max_tokens)
            )
            yield first._replace(begins_line="\n" in gap or own.start == 0)
            yield from others
            extra = 0
        previous_end = batch[-1].end


def _break_up(sentence: Stretch, num_tokens: int, max_tokens: int) -> Iterator[Sentence]:
    """At spaces, if it has any. The parts are short, so that pieces can overlap."""
    text, start, length = sentence.passage.text, sentence.start, sentence.end - sentence.start
    step = max(1, length * max_tokens // num_tokens // 4)
    while start < sentence.end:
        end = min(start + step, sentence.end)
        if end < sentence.end and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield Sentence(
            sentence._replace(start=start, end=end), 1 + num_tokens * (end - start) // length
        )
        start = end


def _take_last(sentences: list[Sentence], max_tokens: float) -> list[Sentence]:
    for count, sentence in enumerate(reversed(sentences)):
        if (max_tokens := max_tokens - sentence.num_tokens) < 0:
            return sentences[len(sentences) - count :]
    return [*sentences]


def _replace_text(entry: dict[str, Any], text: str) -> dict[str, Any]:
    return entry | {"content" if "role" in entry else "text": text}
