from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decision.images import ImageSpec, read_images
from decision.prompt.encoder import Encoder
from tokentree.scorer import Images
from tokentree.threads import with_checkpoints
from tokentree.tree import Path, count_shared
from treeserve_client.wire.contexts import Context, ContextError, ImageUrl, read_context
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.request import Truncation

_SAMPLE = "sample"
_ADVICE = "shorten it, or set chunk_tokens or truncate"
# What lies further back cannot change the tokens that follow a context.
_ENDING_CHARACTERS = 128


@dataclass(frozen=True)
class TokenizedContext:
    """One context's prompt, up to the root of the answers' tree."""

    tokens: list[int]
    """Those after `Prompt.prefix`."""
    num_truncated: int = 0
    images: Images | None = None
    text: str = ""
    """What is kept of the context, without its images."""
    ending: str = ""
    """Its last characters, as the tokenizer takes them."""

    @property
    def num_tokens(self) -> int:
        """With an estimate for its images."""
        return len(self.tokens) + (self.images.num_tokens if self.images else 0)


class _Passage(NamedTuple):
    """A context as the tokenizer takes it."""

    text: str
    images: Images | None = None
    placeholders: tuple[str, ...] = ()
    """Which the text holds, one for each image."""
    num_unread: int = 0
    """Characters that were left out, as they lie too far past the window."""

    def split_off_images(self) -> tuple[str, str]:
        """The placeholders, and the text without them."""
        text = self.text
        for placeholder in self.placeholders:
            text = text.replace(placeholder, "", 1)
        return "".join(self.placeholders), text


def encode_branches(encoder: Encoder, fixed: str, texts: Sequence[str]) -> tuple[list[Path], int]:
    """The tokens of texts that each follow `fixed`, and how many of its last they replace."""
    alone = encoder.encode(_SAMPLE + fixed)
    continued = encoder.encode_all([_SAMPLE + fixed + text for text in texts])
    # The last token that every text leaves alone is the root of their tree.
    root = min(count_shared(alone, tokens) for tokens in with_checkpoints(continued)) - 1
    return [tuple(tokens[root:]) for tokens in continued], len(alone) - root


class Prompt:
    """Tokenises catalogue, context and answers apart, into the tokens of their joint text.

    Tokens merge across a joint, so each part is tokenised with the fixed text on either side,
    and cut inside that text.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: str,
        lead: str,
        closing: str,
        answers: Sequence[str],
        bridge: str = "",
        images: ImageSpec | None = None,
    ) -> None:
        """The text is: head, lead, context, closing, any thought and its bridge, and an answer.

        Lead and closing each hold a word, which keeps the context from changing others' tokens.
        """
        self.encoder, self._lead, self._closing = encoder, lead, closing
        self._images = images

        head += lead
        bare, whole, alone = encoder.encode_all([head, head + _SAMPLE, self._lead + _SAMPLE])
        num_common = count_shared(whole[::-1], alone[::-1])
        self.prefix = whole[: len(whole) - num_common]
        self.num_shared_tokens = len(bare)
        """The prefix, and the rest of the lead."""
        self._num_skipped = len(alone) - num_common

        self.paths, num_dropped = encode_branches(encoder, bridge or closing, answers)
        self._end = None if bridge else -num_dropped
        bare, bridged = encoder.encode_all([_SAMPLE, _SAMPLE + bridge])
        self.bridge = tuple(bridged[count_shared(bare, bridged) : -num_dropped])
        """From a thought to the root of the tree."""
        self.min_tokens = len(self.prefix) + len(self._encode([_SAMPLE[0]])[0])
        """The length of the shortest prompt."""

    def encode_contexts(
        self,
        contexts: Sequence[Context],
        max_tokens: int,
        truncate: Truncation | None,
        first: int = 0,
    ) -> list[TokenizedContext | InvalidRequestError]:
        """For each context, a prompt of at most `max_tokens`, or why there is none.

        `first` is the index of `contexts[0]` in its request.
        """
        room = max_tokens - len(self.prefix)
        overhead = self.min_tokens - len(self.prefix) - 1
        limit = f"this schema leaves room for {room - overhead:,}; {_ADVICE}"

        outcomes: dict[int, TokenizedContext | InvalidRequestError] = {}
        passages, problems = {}, {}
        for index, context in enumerate(with_checkpoints(contexts)):
            try:
                passage = self._read(context)
                if truncate:
                    passage = self._excerpt(passage, room, truncate)
                elif self.encoder.is_far_longer(passage.text, room):
                    size = len(passage.text.encode())
                    raise ContextError(f"has {size:,} bytes, and so too many tokens: {limit}")
                passages[index] = passage
            except ContextError as error:
                problems[index] = str(error)
        encoded = self._encode([passage.text for passage in passages.values()])
        for (index, passage), tokens in zip(passages.items(), encoded, strict=True):
            # The estimate for images may be high, so they never cost a text more than half.
            reserved = passage.images.num_tokens if truncate and passage.images else 0
            if len(tokens) <= (own_room := room - min(reserved, (room - overhead) // 2)):
                _, text = passage.split_off_images()
                outcomes[index] = TokenizedContext(
                    tokens, 0, passage.images, text, passage.text[-_ENDING_CHARACTERS:]
                )
            elif truncate:
                text, kept = self._truncate(passage, own_room, own_room - overhead, truncate)
                # What was not read is taken to have as many tokens to a character.
                num_tokens = len(tokens) + len(tokens) * passage.num_unread // len(passage.text)
                outcomes[index] = TokenizedContext(
                    kept, num_tokens - len(kept), passage.images, text, text[-_ENDING_CHARACTERS:]
                )
            else:
                problems[index] = f"has {len(tokens) - overhead:,} tokens, but {limit}"
        for index, problem in problems.items():
            outcomes[index] = InvalidRequestError(f"contexts[{first + index}] {problem}")
        return [outcomes[index] for index in range(len(contexts))]

    def encode_ending(self, context: TokenizedContext) -> list[int]:
        """Of a word and its `ending`. They end as its own tokens do."""
        return self.encoder.encode(f"a{context.ending}{self._closing}")[: self._end]

    def _read(self, context: Context) -> _Passage:
        pieces, spec = read_context(context), self._images
        files = read_images([piece for piece in pieces if isinstance(piece, ImageUrl)], spec)
        placeholders = tuple(
            map(self.encoder.trust, spec.placeholders[: len(files)] if spec else ())
        )
        unused = iter(placeholders)
        text = "".join(piece if isinstance(piece, str) else next(unused) for piece in pieces)
        images = spec.attach(files) if spec and files else None
        return _Passage(text, images, placeholders)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.encoder.encode_all([self._lead + text + self._closing for text in texts])
        return [tokens[self._num_skipped : self._end] for tokens in encoded]

    def _excerpt(self, passage: _Passage, room: int, keep: Truncation) -> _Passage:
        """Without what lies so far from the ends to keep that it cannot change their tokens."""
        front, text = passage.split_off_images()
        head = 0 if keep == "tail" else self.encoder.find_reach(text, room)
        tail = 0 if keep == "head" else self.encoder.find_reach(text, room, from_end=True)
        num_unread = len(text) - head - tail
        if num_unread <= 0:
            return passage
        excerpt = front + text[:head] + text[head + num_unread :]
        return passage._replace(text=excerpt, num_unread=num_unread)

    def _truncate(
        self, passage: _Passage, room: int, num_kept: int, keep: Truncation
    ) -> tuple[str, list[int]]:
        """Cut the text, not its tokens, so that what is scored is still a text's tokenisation."""
        # Images move to the front, where no cut can take them.
        front, text = passage.split_off_images()
        starts = [*self.encoder.find_token_starts(text), len(text)]
        num_kept = min(num_kept, len(starts) - 1)
        while True:
            num_head = {"head": num_kept, "tail": 0, "ends": (num_kept + 1) // 2}[keep]
            head, tail = text[: starts[num_head]], text[starts[num_head - num_kept - 1] :]
            kept = "\n".join(filter(None, [head, tail]))
            [tokens] = self._encode([front + kept])
            if len(tokens) <= room or num_kept == 0:
                return kept, tokens
            num_kept = max(0, num_kept - (len(tokens) - room))
