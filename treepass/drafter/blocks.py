"""The cache blocks behind each branch, taken from the engine's own pool.

Attention rewinds by forgetting a length. A recurrent state cannot, so one is kept for each
position that a commit may go back to.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from speculative.drafter.sequence import DraftBranch, OpenSequence
from tokentree.tree import Ints
from treepass.messages.rollout import BlockWork


@dataclass(slots=True)
class _Held:
    tables: "list[array[int]]"
    """For each attention group. A fork's begins at the block in which it leaves the chain."""
    states: dict[int, list[int]]
    """By the number of tokens computed, a block for each recurrent group."""
    fork_len: int = 0
    forks: "dict[DraftBranch, _Held]" = field(default_factory=dict)


class BranchBlocks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._needs_zeroing = scheduler.needs_kv_cache_zeroing
        self._has_checkpoints = scheduler.cache_config.enable_prefix_caching
        self._recurrent: dict[int, int] = {}
        self._attention: dict[int, int] = {}
        """The block size of each group."""
        for index, group in enumerate(scheduler.kv_cache_config.kv_cache_groups):
            is_recurrent = issubclass(group.manager_cls, MambaManager)
            (self._recurrent if is_recurrent else self._attention)[index] = group.block_size
        self._held: dict[OpenSequence, _Held] = {}

    @property
    def has_states(self) -> bool:
        return bool(self._recurrent)

    @property
    def num_free(self) -> int:
        return self._pool.get_num_free_blocks()

    def count_blocks(self, num_tokens: int, num_states: int) -> int:
        """The most that so many consecutive tokens and so many states can take."""
        num_attention = sum(num_tokens // size + 2 for size in self._attention.values())
        return num_attention + num_states * len(self._recurrent)

    def take_over(
        self, sequence: OpenSequence, blocks: Sequence[Sequence[KVCacheBlock]], length: int
    ) -> None:
        """From a request that has just computed `length` tokens, and is about to be freed."""
        tables = [blocks[group][: -(-length // size)] for group, size in self._attention.items()]
        state = [
            blocks[group][(length - 1) // size if self._has_checkpoints else 0]
            for group, size in self._recurrent.items()
        ]
        for taken in (*tables, state):
            self._pool.touch(taken)
        self._held[sequence] = _Held(
            [array("i", [block.block_id for block in table]) for table in tables],
            {length: [block.block_id for block in state]} if state else {},
        )

    def make_tables(
        self, branches: Sequence[DraftBranch], depth: int, work: BlockWork
    ) -> dict[int, Ints]:
        """With room for each branch to grow by `depth` tokens."""
        owns = [self._find(branch, work) for branch in branches]
        ends = [branch.length + depth - 1 for branch in branches]
        tables = {}
        for index, (group, size) in enumerate(self._attention.items()):
            width, rows = -(-max(ends) // size), array("i")
            padding = array("i", [0]) * width
            for branch, own, end in zip(branches, owns, ends, strict=True):
                first, blocks = own.fork_len // size, own.tables[index]
                if (num_missing := -(-end // size) - first - len(blocks)) > 0:
                    blocks.extend(new := self._allocate(num_missing))
                    work.zeros += new if self._needs_zeroing else []
                shared = self._held[branch.sequence].tables[index][:first]
                rows += (shared + blocks + padding)[:width]
            tables[group] = np.frombuffer(rows, np.int32).reshape(len(branches), width)
        return tables

    def advance_states(self, branches: Iterable[DraftBranch], positions: Iterable[int]) -> Ints:
        """For a pass over these positions, [2, group, row]: the blocks before and after."""
        pairs = []
        for branch, position in zip(branches, positions, strict=True):
            chain = self._held[branch.sequence]
            states = chain.forks.get(branch, chain).states
            self._free(states.get(position + 1, ()))  # of a pass that was planned and not run
            states[position + 1] = self._allocate(len(self._recurrent))
            pairs.append((states.get(position) or chain.states[position], states[position + 1]))
        return np.array(pairs, np.int32).transpose(1, 2, 0)

    def keep_chain(self, sequence: OpenSequence) -> None:
        held = self._held[sequence]
        if fork := held.forks.pop(sequence.chain, None):
            # What the chain had past the fork is freed with the other forks.
            for table, own, size in zip(
                held.tables, fork.tables, self._attention.values(), strict=True
            ):
                first = fork.fork_len // size
                table[first:], own[:] = own, table[first:]
            passed = {n: held.states.pop(n) for n in list(held.states) if n > fork.fork_len}
            held.states |= fork.states
            fork.states, held.forks[sequence.chain] = passed, fork
        for fork in held.forks.values():
            self._free_held(fork)
        held.forks.clear()
        last = sequence.chain.num_computed
        for length in [n for n in held.states if not min(last, len(sequence.text)) <= n <= last]:
            self._free(held.states.pop(length))

    def release(self, sequence: OpenSequence) -> None:
        if held := self._held.pop(sequence, None):
            for own in (*held.forks.values(), held):
                self._free_held(own)

    def _find(self, branch: DraftBranch, work: BlockWork) -> _Held:
        chain = self._held[branch.sequence]
        if branch is branch.sequence.chain:
            return chain
        if not (fork := chain.forks.get(branch)):
            fork = chain.forks[branch] = _Held([], {}, branch.num_computed)
            for table, size in zip(chain.tables, self._attention.values(), strict=True):
                copies = self._allocate(1) if fork.fork_len % size else []
                work.copies += [(table[fork.fork_len // size], copy) for copy in copies]
                fork.tables.append(array("i", copies))
        return fork

    def _allocate(self, count: int) -> list[int]:
        return [block.block_id for block in self._pool.get_new_blocks(count)]

    def _free_held(self, held: _Held) -> None:
        for blocks in (*held.tables, *held.states.values()):
            # The prefix cache evicts first what is freed first.
            self._free(blocks[::-1])

    def _free(self, block_ids: Sequence[int]) -> None:
        if block_ids:
            self._pool.free_blocks(map(self._pool.blocks.__getitem__, block_ids))
