"""Cuts a walk into runs, whose nodes a GPU scans many at a time.

A *segment* is up to `SEGMENT_NODES` nodes that all descend from one node before it, and so start
from one state. It gives one state back, so at most one of them has children after it: its *exit*.
A *run* is a chain of full segments, and then one segment of any shape.
"""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

SEGMENT_NODES = 32


def cut_runs(parents: Indices, subtree_ends: Indices) -> Indices:
    """[runs, 3]: each one's first node, its end, and its last segment's exit or else last node."""
    nodes = np.arange(len(parents))
    last_children = nodes.copy()
    np.maximum.at(last_children, parents[parents >= 0], nodes[parents >= 0])
    chain_ends = np.flatnonzero(last_children != nodes + 1)
    runs, first = [], 0
    while first < len(nodes):
        chain_len = chain_ends[np.searchsorted(chain_ends, first)] - first
        start = first + chain_len // SEGMENT_NODES * SEGMENT_NODES
        limit = subtree_ends[parents[start]] if parents[start] >= 0 else len(nodes)
        segment = nodes[start : min(start + SEGMENT_NODES, limit)]
        # Whether each node would have children outside, if the segment ended at each other.
        is_open = (segment <= segment[:, None]) & (last_children[segment] > segment[:, None])
        # A cut between whole subtrees is best, as the rest of a cut one needs a segment of its own.
        last = len(segment) - 1 - is_open.sum(1)[::-1].argmin()
        exit_ = segment[is_open[last].argmax() if is_open[last].any() else last]
        runs.append((first, segment[last] + 1, exit_))
        first = segment[last] + 1
    return np.array(runs, np.int64)
