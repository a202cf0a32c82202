from dataclasses import dataclass

from tokentree.query import TreeQuery


@dataclass(frozen=True)
class Shard:
    """Contexts that follow one prefix, each with its query: what one engine is given at a time."""

    prefix: list[int]
    contexts: list[list[int]]
    queries: list[TreeQuery]
    cache_salt: str | None = None

    @property
    def costs(self) -> list[int]:
        """The tokens that each context runs through the model, once the prefix is cached."""
        pairs = zip(self.contexts, self.queries, strict=True)
        return [len(context) + len(query.tree) for context, query in pairs]

    @property
    def max_path_tokens(self) -> int:
        """The window that it needs: the most in a prompt and one path of its tree."""
        pairs = zip(self.contexts, self.queries, strict=True)
        return len(self.prefix) + max(len(context) + query.depth for context, query in pairs)
