"""Trees of tokens, and the protocol for scoring one after a context."""

from tokentree.query import Fork, TreeQuery
from tokentree.scorer import (
    NO_ATTACHMENTS,
    Attachments,
    Reasoner,
    Reasoning,
    Scorer,
    Scores,
    Thought,
)
from tokentree.shard import Images, Shard
from tokentree.tree import Path, TokenTree

__all__ = [
    "NO_ATTACHMENTS",
    "Attachments",
    "Fork",
    "Images",
    "Path",
    "Reasoner",
    "Reasoning",
    "Scorer",
    "Scores",
    "Shard",
    "Thought",
    "TokenTree",
    "TreeQuery",
]
