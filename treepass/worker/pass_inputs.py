"""Writes a drafter's passes straight into the buffers that vLLM's decode graphs read."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

from tokentree.tree import Ints
from treepass.messages.rollout import Pass
from treepass.worker.runner import TreeRunner
from treepass.worker.transfer import upload, upload_into

# A pass reaches the device as one array of these rows, and then a row of slots for each group.
_POSITIONS, _LENGTHS, _TOKENS, _OFFSETS, _SLOTS = range(5)
# On Hopper, a graph of fewer rows has slower matrix products.
_MIN_GRAPH_ROWS = 8


class PassLayout(NamedTuple):
    shape: BatchExecutionDescriptor
    batch: InputBatch
    packed: torch.Tensor
    slots: torch.Tensor


class PassInputs:
    def __init__(self, runner: TreeRunner) -> None:
        self._runner = runner
        self._num_fields = _SLOTS + len(runner.block_tables.block_sizes)
        self.get_layout = cache(self._make_layout)
        self._get_packed = cache(self._make_packed)
        self._graphs: dict[BatchExecutionDescriptor, torch.cuda.CUDAGraph] = {}
        self._groups = [group for groups in runner.attn_groups for group in groups]
        self._tables: dict[int, Ints] = {}
        self._branches: list[int] = []

    def begin(self, tables: dict[int, Ints]) -> None:
        """A rollout, whose branches have these blocks."""
        self._tables, self._branches = tables, []

    def write(self, pass_: Pass, layout: PassLayout) -> dict[str, Any] | None:
        """Gives the attention's metadata, unless the pass runs as a graph that needs none."""
        self._write_tables(pass_, layout)
        packed = self._pack(pass_, layout.shape.num_tokens)
        upload_into(layout.packed, packed)
        if graph := self._graphs.get(layout.shape):
            graph.replay()
            return None
        if self._can_capture(layout.shape):
            self._graphs[layout.shape] = self._capture(layout)
            return None
        self._unpack(layout)
        return self._prepare_attention(layout, layout.batch, packed[_LENGTHS])

    def _make_layout(self, size: int) -> PassLayout:
        runner = self._runner
        assert runner.cudagraph_manager
        padded = max(size, min(_MIN_GRAPH_ROWS, runner.max_num_reqs))
        shape = runner.cudagraph_manager.dispatch(padded, padded, 1, 0, 1)
        if shape.cg_mode != CUDAGraphMode.FULL:
            shape = replace(shape, cg_mode=CUDAGraphMode.NONE, num_tokens=size, num_reqs=size)
        slots = runner.block_tables.slot_mappings[:, : shape.num_tokens]
        batch = _make_batch(runner, size, shape)
        return PassLayout(shape, batch, self._get_packed(shape.num_tokens), slots)

    def _make_packed(self, num_rows: int) -> torch.Tensor:
        shape = self._num_fields, num_rows + 1
        return torch.zeros(shape, dtype=torch.int64, device=self._runner.device)

    def _pack(self, pass_: Pass, num_rows: int) -> np.ndarray:
        size, block_sizes = len(pass_.branches), self._runner.block_tables.block_sizes
        packed = np.zeros((self._num_fields, num_rows + 1), np.int64)
        packed[_POSITIONS, :size], packed[_LENGTHS, :size] = pass_.positions, pass_.positions + 1
        packed[_TOKENS, :size] = 0 if pass_.tokens is None else pass_.tokens
        packed[_OFFSETS], packed[_SLOTS:] = np.minimum(np.arange(num_rows + 1), size), -1
        for group, table in self._tables.items():
            columns, offsets = np.divmod(pass_.positions, block_sizes[group])
            blocks = table[pass_.branches, columns]
            packed[_SLOTS + group, :size] = blocks * block_sizes[group] + offsets
        return packed

    def _unpack(self, layout: PassLayout) -> None:
        batch, packed = layout.batch, layout.packed
        buffers = batch.positions, batch.seq_lens, batch.input_ids, batch.query_start_loc
        for buffer, values in zip(buffers, packed[:_SLOTS], strict=True):
            buffer.copy_(values[: len(buffer)])
        layout.slots.copy_(packed[_SLOTS:, :-1])
        if self._runner.model_config.is_moe:
            batch.is_padding.copy_(packed[_LENGTHS, :-1] == 0)

    def _write_tables(self, pass_: Pass, layout: PassLayout) -> None:
        runner, branches = self._runner, pass_.branches.tolist()
        # Attention reads no blocks for the rows that a smaller pass leaves empty.
        kept = self._branches if pass_.states is not None else self._branches[: len(branches)]
        if branches != kept:
            self._branches = branches
            on_device = runner.block_tables.get_dummy_block_tables(len(layout.batch.seq_lens))
            for group, table in self._tables.items():
                rows = table[pass_.branches]
                upload_into(on_device[group][: len(rows), : rows.shape[1]], rows)
        runner.forget_trees(layout.batch)
        if pass_.states is not None:
            self._load_states(pass_.states)

    def _load_states(self, states: Ints) -> None:
        """A recurrent layer updates its state in place, so it is given a copy."""
        runner = self._runner
        runner.copy_blocks(states.reshape(2, -1).T.tolist())
        all_tables = runner.block_tables.input_block_tables
        tables = (table for group, table in enumerate(all_tables) if group not in self._tables)
        for table, blocks in zip(tables, upload(states[1].copy(), runner.device), strict=True):
            table[: len(blocks)] = blocks[:, None]

    def _prepare_attention(
        self, layout: PassLayout, batch: InputBatch, max_lengths: np.ndarray
    ) -> dict[str, Any]:
        runner, num_reqs = self._runner, len(batch.seq_lens)
        batch.seq_lens_cpu_upper_bound = torch.from_numpy(max_lengths[:num_reqs]).int()
        tables = tuple(table[:num_reqs] for table in runner.block_tables.input_block_tables)
        mode, groups = layout.shape.cg_mode, runner.attn_groups
        return runner.model_state.prepare_attn(
            batch, mode, tables, layout.slots, groups, runner.kv_cache_config
        )

    def _can_capture(self, shape: BatchExecutionDescriptor) -> bool:
        return shape.cg_mode == CUDAGraphMode.FULL and all(
            group.supports_draft_decode_metadata_update and group.kernel_block_table is None
            for group in self._groups
        )

    def _capture(self, layout: PassLayout) -> torch.cuda.CUDAGraph:
        """Prepares this pass, in a way that holds for any other of its shape."""
        runner, size = self._runner, len(layout.batch.seq_lens)
        batch = _make_batch(runner, size, layout.shape)
        self._unpack(layout)
        metadata = self._prepare_attention(layout, batch, np.full(size, runner.max_model_len))

        def prepare() -> None:
            self._unpack(layout)
            for group in self._groups:
                group.update_draft_decode_metadata(metadata)

        first = next(iter(self._graphs.values()), None)
        return _record(prepare, first.pool() if first else None)


def _record(work: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
    """Without the garbage collection and the emptied caches of `torch.cuda.graph`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def _make_batch(runner: TreeRunner, size: int, shape: BatchExecutionDescriptor) -> InputBatch:
    """Of decodes that belong to none of the runner's requests. It overwrites the input buffers."""
    buffers, padded_size = runner.input_buffers, shape.num_reqs or size
    return replace(
        InputBatch.make_dummy(size, size, buffers, max_query_len=1, is_padding=False),
        num_reqs_after_padding=padded_size,
        num_tokens_after_padding=shape.num_tokens,
        query_start_loc=buffers.query_start_loc[: padded_size + 1],
        query_start_loc_np=np.minimum(np.arange(padded_size + 1, dtype=np.int32), size),
        seq_lens=buffers.seq_lens[:padded_size],
        input_ids=buffers.input_ids[: shape.num_tokens],
        positions=buffers.positions[: shape.num_tokens],
        is_padding=buffers.is_padding[: shape.num_tokens],
    )
