"""Lets code that tokenises its texts one by one use all the cores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokentree.threads import checkpoint


class BatchingTokenizer:
    """Stands in for a tokenizer. Texts wait until one's tokens are needed, and then go together."""

    def __init__(self, stock: Any, encode_all: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self.apply_chat_template, self._encode_all = stock.apply_chat_template, encode_all
        self._texts: list[str] = []
        self._encoded: list[list[int]] = []

    def encode(self, text: str, add_special_tokens: bool) -> "PendingTokens":
        checkpoint()
        self._texts.append(text)
        return PendingTokens(self, len(self._texts) - 1)

    def find_tokens(self, index: int) -> list[int]:
        if index >= len(self._encoded):
            self._encoded += self._encode_all(self._texts[len(self._encoded) :])
        return self._encoded[index]


@dataclass(frozen=True)
class PendingTokens:
    tokenizer: BatchingTokenizer
    index: int

    @property
    def tokens(self) -> list[int]:
        return self.tokenizer.find_tokens(self.index)

    def __len__(self) -> int:
        return len(self.tokens)
