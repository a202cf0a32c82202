"""A drafter's whole round, inside one engine step.

A small model's pass takes less time than vLLM needs to schedule and prepare it. So a draft is
asked for as a chain of placeholders, which gets it cache slots, and is decoded into them here.
"""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from treepass.payload import Rollout
from treepass.worker.batch import TreeChunk


def roll_out(
    runner: GPUModelRunner, chunks: list[TreeChunk], hidden_states: torch.Tensor, batch: InputBatch
) -> None:
    """Each chunk starts with its text's last token. Overwrites the step's inputs and outputs."""
    num_logprobs = max(cast(Rollout, chunk.request.wanted).num_logprobs for chunk in chunks)
    rows = async_tensor_h2d([chunk.batch_row for chunk in chunks], runner.device, torch.int64)
    states = hidden_states[rows]
    decoder = _Decoder(runner, chunks, batch)
    tokens, logits = decoder.sample(states, 0)
    steps = [_describe(tokens, logits, num_logprobs)]
    for depth in range(1, max(chunk.stop for chunk in chunks)):
        tokens, logits = decoder.sample(decoder.forward(tokens, depth), depth)
        steps.append(_describe(tokens, logits, num_logprobs))
    for chunk, results in zip(chunks, torch.stack(steps, 1).float(), strict=True):
        chunk.request.results = results[: chunk.stop]


def _describe(tokens: torch.Tensor, logits: torch.Tensor, num_logprobs: int) -> torch.Tensor:
    if not num_logprobs:
        return tokens[:, None]
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    ids = torch.cat([tokens[:, None], logprobs.topk(num_logprobs).indices], 1)
    return torch.cat([ids, logprobs.gather(1, ids)], 1)


class _Decoder:
    """Decode steps that wait neither for the scheduler nor for the device."""

    def __init__(self, runner: GPUModelRunner, chunks: list[TreeChunk], batch: InputBatch) -> None:
        assert runner.cudagraph_manager
        size, buffers, device = len(chunks), runner.input_buffers, runner.device
        self._runner, self._graphs = runner, runner.cudagraph_manager
        self._shape = shape = self._graphs.dispatch(size, size, 1, 0, 1)
        if shape.cg_mode != CUDAGraphMode.FULL:
            self._shape = shape = replace(shape, cg_mode=CUDAGraphMode.NONE, num_tokens=size)
        padded_size = shape.num_reqs or size

        # [depth, request]. One that has run out of slots keeps to its last.
        starts, stops = np.array([(c.request.context_len, c.stop) for c in chunks]).T
        self._lengths = np.zeros((stops.max(), padded_size), np.int32)
        self._lengths[:, :size] = starts + np.minimum(1 + np.arange(stops.max())[:, None], stops)
        self._seq_lens = async_tensor_h2d(self._lengths, device)
        self._positions = self._seq_lens[:, :size].long() - 1

        # vLLM has yet to read this one for the step itself.
        batch.query_start_loc = batch.query_start_loc.clone()
        offsets = np.minimum(np.arange(len(buffers.query_start_loc), dtype=np.int32), size)
        async_tensor_h2d(offsets, out=buffers.query_start_loc)
        slots = batch.idx_mapping_np[[chunk.batch_index for chunk in chunks]]
        self._batch = replace(
            batch,
            num_reqs=size,
            num_reqs_after_padding=padded_size,
            num_tokens=size,
            num_tokens_after_padding=shape.num_tokens,
            max_query_len=1,
            idx_mapping=async_tensor_h2d(slots, device, torch.int64),
            idx_mapping_np=slots,
            expanded_local_pos=batch.expanded_local_pos[:size],
            is_prefilling_np=np.zeros(size, bool),
            query_start_loc=buffers.query_start_loc[: padded_size + 1],
            query_start_loc_np=offsets,
            seq_lens=buffers.seq_lens[:padded_size],
            input_ids=buffers.input_ids[:size],
            positions=buffers.positions[:size],
        )
        self._tables = runner.block_tables.gather_block_tables(self._batch.idx_mapping, padded_size)

    def sample(self, states: torch.Tensor, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens, and the logits that they were sampled by."""
        runner, batch = self._runner, self._batch
        assert runner.sampler
        return runner.sampler.sample(
            runner.model.compute_logits(states),  # type: ignore[operator]
            batch.idx_mapping,
            batch.idx_mapping,
            batch.idx_mapping_np,
            self._positions[depth],
            batch.input_ids,
            batch.expanded_local_pos,
            self._lengths[depth],
        )

    def forward(self, tokens: torch.Tensor, depth: int) -> torch.Tensor:
        runner, batch, shape = self._runner, self._batch, self._shape
        batch.input_ids.copy_(tokens)
        batch.positions.copy_(self._positions[depth])
        batch.seq_lens.copy_(self._seq_lens[depth])
        batch.seq_lens_cpu_upper_bound = torch.from_numpy(self._lengths[depth])
        slots = runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, shape.num_tokens
        )
        metadata = runner.model_state.prepare_attn(
            batch, shape.cg_mode, self._tables, slots, runner.attn_groups, runner.kv_cache_config
        )
        if shape.cg_mode == CUDAGraphMode.FULL:
            return cast(torch.Tensor, self._graphs.run_fullgraph(shape))[: batch.num_reqs]
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=shape.num_tokens,
            slot_mapping=build_slot_mappings_by_layer(slots, runner.kv_cache_config),
        ):
            states: torch.Tensor = runner.model(
                input_ids=batch.input_ids,
                positions=batch.positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )
        return states
