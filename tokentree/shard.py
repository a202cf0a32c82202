from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace

from tokentree.query import TreeQuery
from tokentree.reasoning import Reasoner, Reasoning
from tokentree.scorer import Scorer, Scores


@dataclass(frozen=True)
class Shard:
    """Contexts that follow one prefix, each with its query: what one engine is given at a time."""

    prefix: list[int]
    contexts: list[list[int]]
    queries: list[TreeQuery]
    cache_salt: str | None = None
    reasoning: Reasoning | None = None

    @property
    def costs(self) -> list[int]:
        """The tokens that each context runs through the model, once the prefix is cached."""
        pairs = zip(self.contexts, self.queries, strict=True)
        return [len(context) + self._thought_room + len(query.tree) for context, query in pairs]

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
        take_turn: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
    ) -> Scores:
        """A thought is written before the turn is taken, so that many share each decoding step."""
        tokens, thought = self.prefix + self.contexts[index], None
        if self.reasoning:
            assert reasoner
            thought = await reasoner.reason(tokens, self.reasoning, self.cache_salt)
            tokens = [*tokens, *thought.tokens, *self.reasoning.bridge]
        async with take_turn():
            query = self.queries[index]
            scores = await scorer.score(tokens, query, self.cache_salt, len(self.prefix))
        if thought is None:
            return scores
        return replace(scores, thought=thought, num_cached_tokens=thought.num_cached_tokens)

    @property
    def _thought_room(self) -> int:
        return self.reasoning.max_length if self.reasoning else 0
