"""Trees of tokens, and the protocol for scoring one after a context."""

from tokentree.attachments import NO_ATTACHMENTS, Attachments
from tokentree.query import Fork, TreeQuery
from tokentree.reasoning import Reasoner, Reasoning, Thought
from tokentree.scorer import Scorer, Scores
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
