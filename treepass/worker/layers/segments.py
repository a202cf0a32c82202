"""Cuts a walk into segments, whose nodes a GPU scans all at once.

A *segment* is up to `SEGMENT_NODES` nodes that all descend from one node before it, and so start
from one state. It gives one state back, so at most one of them has children after it: its *exit*.
A *run* is a chain of full segments, and then one segment of any shape.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

SEGMENT_NODES = 32


def cut_tree(parents: Indices, subtree_ends: Indices) -> Indices:
    """[segments, 3]: each one's first node, its run's end, and its run's exit or else last node."""
    nodes = np.arange(len(parents))
    last_children = nodes.copy()
    np.maximum.at(last_children, parents[parents >= 0], nodes[parents >= 0])
    chain_ends = np.flatnonzero(last_children != nodes + 1)
    segments, first = [], 0
    while first < len(nodes):
        chain_len = chain_ends[chain_ends.searchsorted(first)] - first
        start = first + chain_len // SEGMENT_NODES * SEGMENT_NODES
        limit = subtree_ends[parents[start]] if parents[start] >= 0 else len(nodes)
        own = nodes[start : min(start + SEGMENT_NODES, limit)]
        # Whether each node would have children outside, if the segment ended at each other.
        is_open = (own <= own[:, None]) & (last_children[own] > own[:, None])
        # A cut between whole subtrees is best, as the rest of a cut one needs a segment of its own.
        last = len(own) - 1 - is_open.sum(1)[::-1].argmin()
        end, exit_ = own[last] + 1, own[is_open[last].argmax() if is_open[last].any() else last]
        segments += cut_run(first, end, exit_)
        first = end
    return np.array(segments, np.int64)


def cut_run(first: int, end: int, exit_: int) -> list[tuple[int, int, int]]:
    return [(start, end, exit_) for start in range(first, end, SEGMENT_NODES)]
