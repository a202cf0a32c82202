"""Puts one context's own questions into tokens, and weighs their replies."""

import json
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from decision.prompt.tokenize import Prompt, TokenizedContext
from decision.scoring.trie import Floats, Forest, IndistinctValuesError, ValueTrie
from tokentree.query import Fork
from tokentree.tree import Path, count_shared
from treeserve_client.wire.contexts import ContextError

Found = TypeVar("Found")
Search: TypeAlias = Generator[list[Fork], Floats, Found]
"""It yields the forks that it needs in each pass, and is sent their log-probabilities."""

_QUESTION_START = "\n\nQuestion:"
# Some tokenizers treat the start of a text apart, so a piece of one is tokenised after a word.
_WORD = "a"


class Weighed(NamedTuple):
    probabilities: Floats
    label_mass: float | None
    num_nodes: int
    masses: Floats
    """The same, if the model could also choose tokens that no reply has."""


class Replies:
    """The ways in which a branch can go on. Several branches may share them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        try:
            self._trie = ValueTrie(paths)
        except IndistinctValuesError:
            raise ContextError("has texts that the model's tokenizer cannot tell apart") from None
        self._forest = Forest([self._trie])
        self.forks, self.num_reads = self._forest.forks, self._forest.num_reads

    def weigh(self, logprobs: Floats) -> Weighed:
        [(probabilities, label_mass)] = self._forest.weigh(logprobs)
        masses = np.exp(self._forest.sum_paths(logprobs))
        return Weighed(np.array(probabilities), label_mass, self._trie.num_choice_points, masses)


class OwnBranch(NamedTuple):
    stem: Path
    replies: Replies


class Asker:
    def __init__(
        self, prompt: Prompt, context: TokenizedContext, closing: str, has_questions: bool
    ) -> None:
        """`closing` ends the user's message, and begins the reply.

        A question goes into that message, so a tree that has one begins before the message ends.
        """
        self.context, self._encoder, self._closing = context, prompt.encoder, closing
        self._ending = f'{_WORD}{context.ending}"'
        usual = prompt.encode_ending(context)
        self._num_shared = len(usual)
        if has_questions:
            asking = self._encoder.encode(self._ending + _QUESTION_START)
            self._num_shared = count_shared(usual, asking)
        cut = len(context.tokens) - (len(usual) - self._num_shared)
        self.tokens = context.tokens[:cut]
        """The context's, up to the tree."""
        self.tail = tuple(context.tokens[cut:])
        """The rest of them, which now leads to the schema's own tree."""

    def begin(self, question: str, key: str) -> Path:
        """Up to the colon after the reply's first key. With no question, the prompt asks."""
        message = self._ending + (f"{_QUESTION_START} {question}" if question else "")
        tokens = self._encoder.encode(f"{message}{self._closing}{{{write_json(key)}:")
        return tuple(tokens[self._num_shared :])

    def spell(self, texts: Sequence[str]) -> list[Path]:
        """As each would follow a colon. The space between them begins a token, whatever the key."""
        word, *spelt = self._encoder.encode_all([_WORD, *(f"{_WORD} {text}" for text in texts)])
        return [tuple(tokens[len(word) :]) for tokens in spelt]

    def ask(self, question: str, key: str, values: Sequence[object]) -> OwnBranch:
        """Each reply is an object with that key and one of the values."""
        paths = self.spell([write_json(value) + "}" for value in values])
        return OwnBranch(self.begin(question, key), Replies(paths))


def weigh(branches: Sequence[OwnBranch]) -> Search[list[Weighed]]:
    """In one pass, or in none if no branch has a choice."""
    forks = [Fork(stem + path, choices) for stem, own in branches for path, choices in own.forks]
    logprobs = (yield forks) if forks else np.empty(0)
    weighed = []
    for _, replies in branches:
        weighed.append(replies.weigh(logprobs[: replies.num_reads]))
        logprobs = logprobs[replies.num_reads :]
    return weighed


write_json = json.JSONEncoder(ensure_ascii=False).encode
