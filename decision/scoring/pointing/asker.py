"""Puts one context's own questions into tokens, and weighs their replies."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from decision.prompt.encoder import Encoder
from decision.prompt.tokenize import Prompt, TokenizedContext, encode_branches
from decision.scoring.trie import Floats, Forest, IndistinctValuesError, ValueTrie
from tokentree.query import Fork
from tokentree.tree import Path, count_shared
from treeserve_client.wire.contexts import ContextError

Found = TypeVar("Found")
Search: TypeAlias = Generator[list[Fork], Floats, Found]
"""It yields the forks that it needs in each pass, and is sent their log-probabilities."""

_QUESTION_START = "\n\nQuestion:"


class ReplyTree(NamedTuple):
    """The ways in which one branch can go on."""

    stem: Path
    paths: list[Path]

    def make_trie(self) -> ValueTrie:
        try:
            return ValueTrie(self.paths, stem=self.stem)
        except IndistinctValuesError:
            raise ContextError("has texts that the model's tokenizer cannot tell apart") from None


class Weighed(NamedTuple):
    probabilities: Floats
    label_mass: float | None
    num_nodes: int
    masses: Floats
    """The same, if the model could also choose tokens that no reply has."""


@dataclass(frozen=True)
class Asker:
    """A question goes into the user's message, so the tree begins before that message ends."""

    tokens: list[int]
    """The context's, up to there."""
    tail: Path
    """The rest of them, which now leads to the schema's own tree."""
    _encoder: Encoder
    _ending: str
    _num_shared: int
    _closing: str

    @classmethod
    def of(cls, prompt: Prompt, context: TokenizedContext, closing: str) -> "Asker":
        """`closing` ends the user's message, and begins the reply."""
        ending = f'a{context.ending}"'
        usual, asking = (
            prompt.encode_ending(context),
            prompt.encoder.encode(ending + _QUESTION_START),
        )
        num_shared = count_shared(usual, asking)
        cut = len(context.tokens) - (len(usual) - num_shared)
        tokens, tail = context.tokens[:cut], tuple(context.tokens[cut:])
        return cls(tokens, tail, prompt.encoder, ending, num_shared, closing)

    def ask(self, question: str, opening: str, replies: Sequence[str]) -> ReplyTree:
        """Every reply follows `opening`, which holds a word. With no question, the prompt asks."""
        paths, num_dropped = encode_branches(self._encoder, opening, replies)
        message = self._ending + (f"{_QUESTION_START} {question}" if question else "")
        stem = self._encoder.encode(message + self._closing + opening)
        return ReplyTree(tuple(stem[self._num_shared : -num_dropped]), paths)


def weigh(replies: Sequence[ReplyTree]) -> Search[list[Weighed]]:
    """In one pass, or in none if no reply has a choice."""
    tries = [reply.make_trie() for reply in replies]
    forest = Forest(tries)
    logprobs = (yield forest.forks) if forest.forks else np.empty(0)
    weighed = []
    for trie, (probabilities, label_mass) in zip(tries, forest.weigh(logprobs), strict=True):
        own, logprobs = np.split(logprobs, [trie.num_reads])
        masses = np.exp([own[reads].sum() for reads in trie.reads])
        weighed.append(Weighed(np.array(probabilities), label_mass, trie.num_choice_points, masses))
    return weighed


def write_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def open_member(name: str) -> str:
    """The start of a JSON object, up to the quote that ends its first key."""
    return "{" + write_json(name)[:-1]
