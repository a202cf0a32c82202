"""Lays out a round as decode passes, which are the ones that have CUDA graphs for any model."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from speculative.drafter.sequence import DraftBranch
from treepass.drafter.blocks import BranchBlocks
from treepass.messages.rollout import Pass

_Row: TypeAlias = tuple[int, int, int]
"""A branch, a position and a token."""


def plan_passes(
    branches: Sequence[DraftBranch],
    depth: int,
    blocks: BranchBlocks,
    max_rows: int,
    vocab_size: int,
) -> tuple[list[Pass], list[Pass]]:
    """Those that compute the tokens that a branch is behind by, and those that sample."""
    last: list[_Row] = []
    behind: list[tuple[int, _Row]] = []
    for index, branch in enumerate(branches):
        # Token 0 stands in for padding ids that only the target has.
        tokens = [token if token < vocab_size else 0 for token in branch.uncomputed]
        rows = [(index, position, t) for position, t in enumerate(tokens, branch.num_computed)]
        last.append(rows.pop())
        behind += enumerate(rows)
    behind.sort()

    if blocks.has_states:
        batches = [[row for _, row in group] for _, group in groupby(behind, lambda row: row[0])]
    else:
        # A pass stores all its keys before it attends, so its rows can follow one another.
        rows = [row for _, row in behind]
        split = max(0, len(rows) - (max_rows - len(last)))
        batches = [rows[i : min(i + max_rows, split)] for i in range(0, split, max_rows)]
        last += rows[split:]
    *catching_up, first = [Pass(*np.array(batch, np.int32).T) for batch in (*batches, last)]
    indices, positions = first.branches[: len(branches)], first.positions[: len(branches)]
    sampled = [first, *(Pass(indices, positions + step, None) for step in range(1, depth))]

    def add_states(pass_: Pass) -> Pass:
        owners = (branches[index] for index in pass_.branches.tolist())
        return pass_._replace(states=blocks.advance_states(owners, pass_.positions.tolist()))

    if blocks.has_states:
        return list(map(add_states, catching_up)), list(map(add_states, sampled))
    return catching_up, sampled
