"""One question's values as a trie of tokens, and the ways to get probabilities from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokentree.query import Fork
from tokentree.threads import with_checkpoints
from tokentree.tree import Path, count_shared

Floats: TypeAlias = NDArray[np.float64]


class IndistinctValuesError(ValueError):
    """Two values, by index, of which one's tokens begin the other's."""


@dataclass
class Node:
    """A point where the values that are still possible part ways."""

    fork: Fork
    children: list["Node | int"]
    """For each choice, the next such point, or the index of the only value left."""


class ValueTrie:
    def __init__(
        self,
        paths: Sequence[Path],
        *,
        stem: Path = (),
        is_whole: bool = False,
        spend: Callable[[int], None] = lambda num_tokens: None,
    ) -> None:
        """With `is_whole`, every token from the first fork on is read, even an only choice.

        `spend` is told the length of each fork's path before that is made, and may raise.
        """
        self.paths, self.is_whole = paths, is_whole
        self.stem = stem
        """What precedes every path."""
        self.nodes: list[Node] = []
        """Depth-first. A node's choices are in the order of their first listed values."""
        self.num_reads = 0
        self.reads: list[list[int]] = [[] for _ in paths]
        """For each value, the choices made on the way to it."""

        order = sorted(range(len(paths)), key=paths.__getitem__)
        for first, second in pairwise(order):
            if paths[second][: len(paths[first])] == paths[first]:
                raise IndistinctValuesError(first, second)
        self.num_shared = count_shared(paths[order[0]], paths[order[-1]])

        roots: list[Node | int] = []
        pending = [(order, self.num_shared, roots)]
        while pending:
            values, depth, siblings = pending.pop()
            if not is_whole:
                depth = count_shared(paths[values[0]], paths[values[-1]])
            if depth == len(paths[values[0]]):
                siblings.append(values[0])
            else:
                spend(len(stem) + depth)
                node, groups = self._add_node(values, depth)
                siblings.append(node)
                pending += [(group, depth + 1, node.children) for group in reversed(groups)]
        self.root = roots[0]
        self.num_choice_points = sum(len(node.children) > 1 for node in self.nodes)

    @property
    def common_path(self) -> Path:
        """The tokens before the first choice."""
        return self.stem + self.paths[0][: self.num_shared]

    def _add_node(self, values: list[int], depth: int) -> tuple[Node, list[list[int]]]:
        """`values` are sorted by path, as are the groups that they part into."""
        paths = self.paths
        groups = sorted((list(g) for _, g in groupby(values, lambda v: paths[v][depth])), key=min)
        choices = tuple(paths[group[0]][depth] for group in groups)
        node = Node(Fork(self.stem + paths[values[0]][:depth], choices), [])
        self.nodes.append(node)
        for group in groups:
            for value in group:
                self.reads[value].append(self.num_reads)
            self.num_reads += 1
        return node, groups


class Forest:
    """Several tries, whose values all get their exact probabilities in a few array operations."""

    def __init__(self, tries: Sequence[ValueTrie]) -> None:
        self.forks = [node.fork for trie in tries for node in trie.nodes]
        self._is_whole = any(trie.is_whole for trie in tries)
        self._widths = np.array([len(fork.choices) for fork in self.forks], np.intp)
        self._fork_starts = self._widths.cumsum() - self._widths
        self._value_bounds = np.cumsum([0] + [len(trie.paths) for trie in tries]).tolist()
        self._first_forks = np.cumsum([0] + [len(trie.nodes) for trie in tries]).tolist()
        steps = []
        self.num_reads = 0
        for trie, first_value in zip(with_checkpoints(tries), self._value_bounds, strict=False):
            for value, reads in enumerate(trie.reads, first_value):
                steps += [(value, self.num_reads + read) for read in reads]
            self.num_reads += trie.num_reads
        self._step_values, self._step_reads = np.array(steps, np.intp).reshape(-1, 2).T

    def weigh(self, logprobs: Floats) -> list[tuple[list[float], float | None]]:
        """For each trie: its values' probabilities, and its first fork's whole-vocabulary mass.

        A value's probability is the product of a softmax over each fork on its path. In whole
        tries, it is the product of its tokens' own probabilities, normalised over the values.
        """
        log_masses = np.logaddexp.reduceat(logprobs, self._fork_starts)
        choices = logprobs if self._is_whole else logprobs - log_masses.repeat(self._widths)
        totals = self.sum_paths(choices)
        if self._is_whole:
            sizes = np.diff(self._value_bounds)
            totals = totals - np.logaddexp.reduceat(totals, self._value_bounds[:-1]).repeat(sizes)
        probabilities = np.exp(totals).tolist()
        masses = np.exp(log_masses.clip(max=0)).tolist()
        return [
            (probabilities[start:stop], masses[first_fork] if stop - start > 1 else None)
            for (start, stop), first_fork in zip(
                pairwise(self._value_bounds), self._first_forks, strict=False
            )
        ]

    def sum_paths(self, by_read: Floats) -> Floats:
        """For each value, the sum over the choices that lead to it."""
        sums = np.bincount(self._step_values, by_read[self._step_reads], self._value_bounds[-1])
        return sums.astype(np.float64, copy=False)


@dataclass
class GreedyWalk:
    """Follows the likeliest token at each fork, one fork a round."""

    position: Node | int
    probability: float = 1.0
    num_nodes: int = 0
    label_mass: float | None = None

    def advance(self, logprobs: Floats) -> None:
        assert isinstance(self.position, Node)
        log_mass, best = np.logaddexp.reduce(logprobs), int(logprobs.argmax())
        if self.label_mass is None:
            self.label_mass = min(1.0, float(np.exp(log_mass)))
        self.probability *= float(np.exp(logprobs[best] - log_mass))
        self.num_nodes += 1
        self.position = self.position.children[best]
