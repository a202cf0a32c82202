"""A drafter's round on a rank: decode passes that wait neither for a scheduler nor for the device.

A small model's pass takes less time than vLLM needs to schedule and prepare one.
"""

import time
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

from tokentree.tree import Ints
from treepass.drafter.rollout import Pass, Rollout, RolloutResult
from treepass.worker.draft_sampler import DraftSampler
from treepass.worker.runner import TreeRunner


@torch.inference_mode()
def roll_out(runner: TreeRunner, rollout: Rollout) -> RolloutResult:
    if zeros := rollout.block_work.zeros:
        assert runner.kv_block_zeroer
        runner.kv_block_zeroer.zero_block_ids(zeros)
    runner.copy_blocks(rollout.block_work.copies)
    decoder = _Decoder(runner, rollout.tables)
    for pass_ in rollout.catching_up:
        decoder.forward(pass_, None)

    started, size = time.perf_counter(), len(rollout.samplings)
    sampler = tokens = None
    for pass_ in rollout.sampled:
        states = decoder.forward(pass_, tokens)[:size]
        logits = runner.model.compute_logits(states)  # type: ignore[operator]
        logits = logits[:, : rollout.vocab_size].contiguous()
        # Made only now, while the device is busy.
        sampler = sampler or DraftSampler(rollout, logits)
        tokens = sampler.sample(logits, runner.input_buffers.positions[:size])
        if sampler.is_hopeless:
            break
    assert sampler
    candidates, logprobs = sampler.collect()
    return RolloutResult(candidates, logprobs, (time.perf_counter() - started) / logprobs.shape[1])


class _Decoder:
    """Writes each pass straight into the buffers that vLLM's decode graphs read."""

    def __init__(self, runner: TreeRunner, tables: dict[int, Ints]) -> None:
        assert runner.cudagraph_manager
        self._runner, self._graphs, self._tables = runner, runner.cudagraph_manager, tables
        self._branches: Ints | None = None

    def forward(self, pass_: Pass, sampled: torch.Tensor | None) -> torch.Tensor:
        runner, tables = self._runner, self._runner.block_tables
        if self._branches is None or not np.array_equal(self._branches, pass_.branches):
            self._lay_out(pass_.branches)
        batch, shape, size = self._batch, self._shape, len(pass_.branches)

        # The rows are positions, lengths, tokens, and then each group's slots.
        inputs = np.zeros((3 + len(tables.block_sizes), shape.num_tokens), np.int64)
        inputs[0, :size], inputs[1, :size], inputs[3:] = pass_.positions, pass_.positions + 1, -1
        inputs[2, :size] = 0 if pass_.tokens is None else pass_.tokens
        for group, table in self._tables.items():
            columns, offsets = np.divmod(pass_.positions, block_size := tables.block_sizes[group])
            inputs[3 + group, :size] = table[pass_.branches, columns] * block_size + offsets
        on_device = async_tensor_h2d(inputs, runner.device)
        batch.positions.copy_(on_device[0])
        batch.seq_lens.copy_(on_device[1, : len(batch.seq_lens)])
        batch.seq_lens_cpu_upper_bound = torch.from_numpy(inputs[1, : len(batch.seq_lens)]).int()
        if sampled is None:
            batch.input_ids.copy_(on_device[2])
        else:
            batch.input_ids[:size] = sampled
        slots = tables.slot_mappings[:, : shape.num_tokens].copy_(on_device[3:])
        if pass_.states is not None:
            self._load_states(pass_.states)

        metadata = runner.model_state.prepare_attn(
            batch, shape.cg_mode, self._on_device, slots, runner.attn_groups, runner.kv_cache_config
        )
        model_inputs = self._make_model_inputs()
        if shape.cg_mode == CUDAGraphMode.FULL:
            return cast(torch.Tensor, self._graphs.run_fullgraph(shape))
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=shape.num_tokens,
            slot_mapping=build_slot_mappings_by_layer(slots, runner.kv_cache_config),
        ):
            return cast(torch.Tensor, runner.model(**model_inputs))

    def _lay_out(self, branches: Ints) -> None:
        runner, buffers, size = self._runner, self._runner.input_buffers, len(branches)
        self._branches, shape = branches, self._graphs.dispatch(size, size, 1, 0, 1)
        if shape.cg_mode != CUDAGraphMode.FULL:
            shape = replace(shape, cg_mode=CUDAGraphMode.NONE, num_tokens=size, num_reqs=size)
        self._shape = shape
        self._batch = batch = _make_batch(runner, size, shape)
        offsets = np.minimum(np.arange(len(buffers.query_start_loc), dtype=np.int32), size)
        async_tensor_h2d(offsets, out=buffers.query_start_loc)
        if runner.model_config.is_moe:
            batch.is_padding.fill_(True)[:size] = False
        self._on_device = runner.block_tables.get_dummy_block_tables(batch.num_reqs_after_padding)
        for group, table in self._tables.items():
            rows = async_tensor_h2d(table[branches], runner.device)
            self._on_device[group][:size, : rows.shape[1]] = rows
        runner.mask_trees(batch, [])

    def _load_states(self, states: Ints) -> None:
        """A recurrent layer updates its state in place, so it is given a copy."""
        self._runner.copy_blocks(states.reshape(2, -1).T.tolist())
        tables = (t for group, t in enumerate(self._on_device) if group not in self._tables)
        copies = async_tensor_h2d(states[1].copy(), self._runner.device)
        for table, blocks in zip(tables, copies, strict=True):
            table[: len(blocks)] = blocks[:, None]

    def _make_model_inputs(self) -> dict[str, Any]:
        runner, batch, state = self._runner, self._batch, self._runner.model_state
        input_ids: torch.Tensor | None = batch.input_ids
        positions, embeddings = batch.positions, None
        if rope := getattr(state, "rope_state", None):
            # In text, all of a position's axes are equal.
            positions = rope.get_positions(len(positions)).copy_(positions)
        if runner.uses_inputs_embeds:
            embeddings = state.dummy_inputs_embeds(len(batch.input_ids), input_ids)
            input_ids = input_ids if requires_raw_input_tokens(runner.model) else None
        return {
            "input_ids": input_ids,
            "positions": positions,
            "inputs_embeds": embeddings,
            "intermediate_tensors": None,
        }


def _make_batch(runner: TreeRunner, size: int, shape: BatchExecutionDescriptor) -> InputBatch:
    """Of decodes that belong to none of the runner's requests."""
    buffers, padded_size = runner.input_buffers, shape.num_reqs or size
    zeros, unread = np.zeros(size, np.int32), buffers.positions[:size]
    offsets = np.minimum(np.arange(padded_size + 1, dtype=np.int32), size)
    return InputBatch(
        req_ids=[""] * size,
        num_reqs=size,
        num_reqs_after_padding=padded_size,
        num_tokens=size,
        num_tokens_after_padding=shape.num_tokens,
        num_scheduled_tokens=zeros + 1,
        max_query_len=1,
        query_start_loc=buffers.query_start_loc[: padded_size + 1],
        query_start_loc_np=offsets,
        seq_lens=buffers.seq_lens[:padded_size],
        input_ids=buffers.input_ids[: shape.num_tokens],
        positions=buffers.positions[: shape.num_tokens],
        is_padding=buffers.is_padding[: shape.num_tokens],
        is_prefilling_np=zeros.astype(bool),
        has_prefill=False,
        decode_graph_eligible=True,
        # Attention reads none of the rest.
        idx_mapping=unread,
        idx_mapping_np=zeros,
        expanded_idx_mapping=unread,
        expanded_local_pos=unread,
        num_draft_tokens=0,
        num_draft_tokens_per_req=None,
        seq_lens_cpu_upper_bound=unread,
        dcp_local_seq_lens=None,
        num_computed_tokens_np=zeros,
        prefill_len_np=zeros,
        num_computed_prefill_tokens_np=zeros,
        logits_indices=unread,
        cu_num_logits=unread,
        cu_num_logits_np=offsets,
        has_structured_output_reqs=False,
        prompt_lens=None,
    )
