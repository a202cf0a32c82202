"""Trees of tokens, and the protocol for scoring one after a context."""

from tokentree.query import Fork, TreeQuery
from tokentree.reasoning import Reasoner, Reasoning, Thought
from tokentree.scorer import Scorer, Scores
from tokentree.shard import Shard
from tokentree.tree import Path, TokenTree

__all__ = [
    "Fork",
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
