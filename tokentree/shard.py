from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from tokentree.query import TreeQuery
from tokentree.scorer import Attachments, Images, Reasoner, Reasoning, Scorer, Scores


@dataclass(frozen=True)
class Shard:
    """Contexts that follow one prefix, each with its query: what one engine is given at a time."""

    prefix: list[int]
    contexts: list[list[int]]
    queries: list[TreeQuery]
    cache_salt: str | None = None
    reasoning: Reasoning | None = None
    adapter: str | None = None
    images: dict[int, Images] = field(default_factory=dict)
    """By the index of their context."""

    @property
    def costs(self) -> list[int]:
        """The tokens that each context runs through the model, once the prefix is cached."""
        pairs = zip(self.contexts, self.queries, strict=True)
        costs = [len(context) + self._thought_room + len(query.tree) for context, query in pairs]
        for index, images in self.images.items():
            costs[index] += images.num_tokens
        return costs

    @property
    def max_path_tokens(self) -> int:
        """The window that it needs: the most in a prompt and one path of its tree."""
        pairs = zip(self.contexts, self.queries, strict=True)
        longest = max(len(context) + query.depth for context, query in pairs)
        return len(self.prefix) + self._thought_room + longest

    async def score_context(
        self,
        index: int,
        scorer: Scorer,
        reasoner: Reasoner | None,
        take_turn: Callable[[], AbstractAsyncContextManager[bool]] = lambda: nullcontext(False),
    ) -> Scores:
        """A thought is written before the turn is taken, so that many share each decoding step."""
        query, thought = self.queries[index], None
        async with self._open_prompt(index, scorer) as (tokens, images):
            num_image_tokens = len(tokens) - len(self.prefix) - len(self.contexts[index])
            attachments = Attachments(self.adapter, images, self.cache_salt)
            if self.reasoning:
                assert reasoner
                thought = await reasoner.reason(tokens, self.reasoning, attachments)
                tokens = [*tokens, *thought.tokens, *self.reasoning.bridge]
            async with take_turn() as is_bulk:
                attachments = attachments._replace(is_bulk=is_bulk)
                scores = await scorer.score(tokens, query, len(self.prefix), attachments)
        if thought:
            scores = replace(scores, thought=thought, num_cached_tokens=thought.num_cached_tokens)
        return replace(scores, num_image_tokens=num_image_tokens) if images else scores

    def _open_prompt(
        self, index: int, scorer: Scorer
    ) -> AbstractAsyncContextManager[tuple[list[int], Any]]:
        tokens = self.prefix + self.contexts[index]
        if index not in self.images:
            return nullcontext((tokens, None))
        room = scorer.max_tokens - self._thought_room - self.queries[index].depth
        return scorer.open_images(tokens, self.images[index], room, self.cache_salt)

    @property
    def _thought_room(self) -> int:
        return self.reasoning.max_length if self.reasoning else 0
