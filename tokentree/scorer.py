"""What an engine does for a tree: it scores it, and may first write a thought."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokentree.query import TreeQuery
from tokentree.tree import Path


class Attachments(NamedTuple):
    """What an engine takes together with a prompt's tokens."""

    adapter: str | None = None
    """The name of a LoRA adapter."""
    images: Any = None
    """In the engine's own form, from `Scorer.open_images`."""
    cache_salt: str | None = None
    """Only prompts with the same one share cached prefixes."""
    is_bulk: bool = False
    """Other prompts may go first."""


NO_ATTACHMENTS = Attachments()


class Images(NamedTuple):
    """Those of one context, whose tokens hold a placeholder for each."""

    files: tuple[bytes, ...]
    num_tokens: int
    """An estimate of what they add to the context."""
    max_pixels: int | None = None
    """A larger one is shrunk to this."""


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


@dataclass(frozen=True)
class Scores:
    logprobs: NDArray[np.float32]
    """Whole-vocabulary log-probabilities, aligned with `TreeQuery.choices`."""
    num_cached_tokens: int
    """Leading context tokens that were read from the prefix cache."""
    num_rows: int
    """Tokens run through the model after the context."""
    thought: Thought | None = None
    """What the model wrote before the tree, in a shard with reasoning."""
    num_image_tokens: int = 0
    """That the context's images added to it."""
    states: NDArray[np.float16] | None = None
    """A row for each of `TreeQuery.taps`, scaled to a root mean square of 1."""


class Scorer(Protocol):
    @property
    def max_tokens(self) -> int:
        """The most that a context and any one fork's path may hold together."""

    async def score(
        self,
        context: list[int],
        query: TreeQuery,
        prefix_len: int = 0,
        attachments: Attachments = NO_ATTACHMENTS,
    ) -> Scores:
        """Score every fork as if its path alone followed the context.

        `prefix_len` says how many of the context's tokens other calls will also begin with, and
        affects only speed. Cancelling frees all that the call holds.
        """

    def open_images(
        self, tokens: list[int], images: Images, max_tokens: int, cache_salt: str | None
    ) -> AbstractAsyncContextManager[tuple[list[int], Any]]:
        """Gives the tokens with their placeholders expanded, and the images to attach to them."""
