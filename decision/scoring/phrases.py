"""Reads one more token of each value that is a phrase. This is part of prompt version 4.

A model that begins "apple press" may only have meant "apple". The next token shows which.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from decision.schema.field import Field, is_phrase
from decision.scoring.lean.lean import Biases
from decision.scoring.trie import Floats, Node, ValueTrie
from tokentree.query import Fork
from tokentree.threads import with_checkpoints
from tokentree.tree import count_shared


class Phrases:
    def __init__(self, questions: Sequence[Field], tries: Mapping[str, ValueTrie]) -> None:
        self.forks: list[Fork] = []
        self._places: list[tuple[Field, int]] = []
        for question in with_checkpoints(questions):
            for index, fork in _find_next_tokens(question, tries[question.id]):
                self.forks.append(fork)
                self._places.append((question, index))

    def add_to(self, biases: Biases, logprobs: Floats) -> Biases:
        """With one context's log-probability for each fork."""
        own: dict[str, Floats] = {}
        for (question, index), logprob in zip(self._places, logprobs, strict=True):
            if question.id not in own:
                own[question.id] = np.zeros(len(question.texts)) + biases.get(question.id, 0)
            own[question.id][index] += logprob
        return {**biases, **own}


def _find_next_tokens(question: Field, trie: ValueTrie) -> Iterator[tuple[int, Fork]]:
    if question.label_counts or not any(map(is_phrase, question.values)):
        return
    pairs = zip(question.values, trie.paths, strict=True)
    endings = [path[::-1] for value, path in pairs if isinstance(value, str)]
    # What all the strings end with, such as their closing quote, tells none from another.
    num_closing = max(1, count_shared(min(endings), max(endings)))
    for node in trie.nodes:
        for index in node.children:
            if isinstance(index, Node) or not is_phrase(question.values[index]):
                continue
            path, depth = trie.paths[index], len(node.fork.path) - len(trie.stem) + 1
            if depth < len(path) - num_closing:
                yield index, Fork(trie.stem + path[:depth], (path[depth],))
