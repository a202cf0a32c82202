import re
import secrets
from collections.abc import Sequence
from typing import Any

from more_itertools import constrained_batches
from tokenizers import AddedToken, Tokenizer

from decision.prompt.tokenizer import TokenizerSpec
from tokentree.threads import checkpoint, with_checkpoints

# The tokenizer's own results take about 100 bytes a token, so only a batch of them is held.
_BATCH_CHARACTERS = 2**16
# A long text is counted in blocks. In a run of one character, tokens hold three or a power of two,
# so they begin at the same places in a block as in the whole text.
_BLOCK_CHARACTERS = 3 * 2**14
# What may begin a control token at a text's end, as a template may join two texts.
_UNFINISHED = r"[<\[][^\s<>\[\]]{0,64}\s{0,64}\Z"


class Encoder:
    """The model's tokenizer, except that a control token typed in a text stays text.

    A prompt has to be tokenised whole, template and users' text together. So here every control
    token answers only to a secret alias, which `trust` writes into the template's own text.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self._backend = backend = Tokenizer.from_str(spec.tokenizer_json)
        backend.no_truncation()
        backend.no_padding()
        self.max_token_bytes: int = max(len(token.encode()) for token in backend.get_vocab())

        template = spec.chat_template
        added = backend.get_added_tokens_decoder()
        controls = {id_: token for id_, token in added.items() if _is_control(token, template)}
        self._secret = secret = secrets.token_hex(8)
        self._aliases = {token.content: f"<{secret}x{id_}>" for id_, token in controls.items()}
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._sealed_pattern = re.compile(f"{self._control_pattern.pattern}|{_UNFINISHED}")

        backend.add_special_tokens([token.content for token in controls.values()])
        backend.add_tokens([_copy_as(t, self._aliases[t.content]) for t in controls.values()])
        backend.encode_special_tokens = True  # that is, as plain text
        self._real_ids: dict[int, int] = {}
        self._spellings: dict[int, list[int]] = {}
        ids = backend.get_vocab()
        for id_, token in controls.items():
            self._real_ids[ids[self._aliases[token.content]]] = id_
            # A SentencePiece vocabulary can also reach `</s>` as an ordinary piece.
            if id_ != spec.unknown_token_id:
                pieces = (piece for char in token.content for piece in backend.model.tokenize(char))
                self._spellings[id_] = [piece.id for piece in pieces]

    def trust(self, text: str) -> str:
        """Mark the control tokens in `text` as real."""
        return self._control_pattern.sub(lambda match: self._aliases[match[0]], text)

    def seal(self, value: Any) -> Any:
        """Hide the control tokens in a text, or in any JSON, from `trust` until `unseal`."""
        if isinstance(value, dict):
            return {self.seal(key): self.seal(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self.seal, value))
        if not isinstance(value, str):
            return value
        return self._sealed_pattern.sub(lambda m: f"{m[0][0]}{self._secret}-{m[0][1:]}", value)

    def unseal(self, text: str) -> str:
        return text.replace(f"{self._secret}-", "")

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        batches = constrained_batches(texts, _BATCH_CHARACTERS, strict=False)
        return [
            self._restore_controls(encoding.ids)
            for batch in with_checkpoints(batches)
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False)
        ]

    def find_reach(self, text: str, max_tokens: int, *, from_end: bool = False) -> int:
        """How many characters hold well over `max_tokens`, or else all. No more are tokenised.

        A cut changes the tokens near it, so the reach leaves as many tokens again to spare.
        """
        starts, reach, num_tokens = range(0, len(text), _BLOCK_CHARACTERS), 0, 0
        # The last block needs no counting, and most texts have no other.
        for start in starts[:0:-1] if from_end else starts[:-1]:
            block = text[start : start + _BLOCK_CHARACTERS]
            reach += len(block)
            num_tokens += len(self.encode(block))
            if num_tokens > 2 * max_tokens and reach >= _BLOCK_CHARACTERS:
                return reach
        return len(text)

    def is_far_longer(self, text: str, max_tokens: int) -> bool:
        """If not, tokenising it whole costs little more than `max_tokens` do."""
        if len(text.encode()) > max_tokens * self.max_token_bytes:
            return True
        return self.find_reach(text, max_tokens) < len(text)

    def find_token_starts(self, text: str) -> list[int]:
        """The index in `text` at which each of its tokens begins."""
        checkpoint()
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        return [start for start, _ in encoding.offsets]

    def _restore_controls(self, ids: list[int]) -> list[int]:
        """Spells out the control tokens that were text, and gives the aliases their real ids."""
        # The usual case has no Python loop, which would keep the event loop from running.
        if not self._spellings.keys().isdisjoint(ids):
            ids = [piece for id_ in ids for piece in self._spellings.get(id_, (id_,))]
        return list(map(self._real_ids.get, ids, ids))


def _is_control(token: AddedToken, template: str) -> bool:
    # Not every control token is flagged special: Qwen's <think> and <|fim_prefix|> are not.
    text = token.content
    return bool(token.special or text.startswith("<|") or (text[0] in "<[" and text in template))


def _copy_as(token: AddedToken, content: str) -> AddedToken:
    return AddedToken(
        content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )
