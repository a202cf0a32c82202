from typing import NamedTuple, Protocol

from tokentree.attachments import Attachments
from tokentree.tree import Path


class Reasoning(NamedTuple):
    """What the model is to write between a context and its tree."""

    max_tokens: int
    stops: tuple[str, ...]
    """Texts that end a thought, and are no part of it."""
    bridge: Path
    """Follows the thought."""

    @property
    def max_length(self) -> int:
        return self.max_tokens + len(self.bridge)


class Thought(NamedTuple):
    tokens: list[int]
    text: str
    num_cached_tokens: int
    """Leading tokens of its prompt that were read from the prefix cache."""


class Reasoner(Protocol):
    async def reason(
        self, prompt: list[int], reasoning: Reasoning, attachments: Attachments
    ) -> Thought:
        """Continues the prompt with its likeliest tokens, and leaves both in the prefix cache."""
