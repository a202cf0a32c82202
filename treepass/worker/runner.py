from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from treepass.obstacles import find_obstacles
from treepass.payload import Rollout, find_payload
from treepass.worker.batch import TreeChunk, TreeRequest, find_chunks, place_by_depth
from treepass.worker.graphs import TreeGraphs
from treepass.worker.kernel import TreeTiles, attend_tree_rows
from treepass.worker.readout import read_chunks
from treepass.worker.rollout import roll_out


class TreeRunner(GPUModelRunner):
    """vLLM's model runner, with three changes for tree rows: positions, attention and readout."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.tree_requests: dict[str, TreeRequest] = {}
        self.tree_chunks: list[TreeChunk] = []
        """This step's rows that need a tree mask. A chain is plain text, and needs none."""
        self._all_chunks: list[TreeChunk] = []
        self.slot_mapping = torch.empty(0)
        self.obstacles: list[str] = []
        """All that stops it from running the tree pass exactly."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if readout := self.prompt_logprobs_worker:
            stock = readout.compute_prompt_token_id_logprobs
            readout.compute_prompt_token_id_logprobs = partial(self._read_out, stock)  # type: ignore[method-assign]

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this before it captures graphs: once to measure them, and once for good."""
        super().initialize_kv_cache(*args, **kwargs)
        self.obstacles = find_obstacles(self)
        if self.obstacles:
            return
        layers = list(get_layers_from_vllm_config(self.vllm_config, Attention).values())
        for layer in layers:
            stock = partial(type(layer.impl).forward, layer.impl)
            layer.impl.forward = partial(self.attend, stock)  # type: ignore[method-assign]
        group_size = layers[0].num_heads // layers[0].num_kv_heads
        block_table = self.block_tables.input_block_tables[0]
        self._tiles = TreeTiles(block_table, group_size, self.max_num_tokens)
        self.cudagraph_manager = TreeGraphs(self)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        # A preempted request comes back through here, and starts afresh.
        for new in scheduler_output.scheduled_new_reqs:
            if payload := find_payload(new.sampling_params):
                context_len = new.prompt_len - len(payload.tree)
                self.tree_requests[new.req_id] = TreeRequest(
                    payload.tree, context_len, payload.wanted
                )

    def _remove_request(self, req_id: str) -> bool:
        self.tree_requests.pop(req_id, None)
        return super()._remove_request(req_id)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        state, uniform_len = super().gather_batch_req_state(scheduler_output, dummy_run)
        if state is None or self.tree_requests.keys().isdisjoint(state.req_ids):
            return state, uniform_len
        # A one-token chunk looks like a decode, whose CUDA graph has no tree kernel.
        return state._replace(decode_graph_eligible=False), None

    def prepare_attn(
        self, input_batch: InputBatch
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        # Cache slots follow the packed order, so they are mapped before positions change.
        block_tables, slot_mappings = super().prepare_attn(input_batch)
        self._all_chunks = (
            find_chunks(input_batch, self.tree_requests) if self.tree_requests else []
        )
        chunks = [chunk for chunk in self._all_chunks if not chunk.request.tree.is_chain]
        if chunks:
            place_by_depth(input_batch.positions, chunks)
            self.slot_mapping = slot_mappings[0]
        self._mask(chunks)
        return block_tables, slot_mappings

    def _mask(self, chunks: list[TreeChunk]) -> None:
        if chunks or self.tree_chunks:
            self._tiles.cut(chunks)
        self.tree_chunks = chunks

    def attend(
        self,
        stock_forward: Callable[..., torch.Tensor],
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: object,
        output: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """Let the stock backend serve every row, then redo the tree's."""
        stock_forward(layer, query, key, value, kv_cache, metadata, output=output, **options)
        if self.tree_chunks or getattr(self.cudagraph_manager, "is_capturing_mixed", False):
            attend_tree_rows(query, kv_cache, output, layer.impl.scale, self._tiles)
        return output

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """A scored tree must end in a token that nobody reads. With no other kind, it is zero."""
        batch, trees = input_batch, self.tree_requests
        if not all(id_ in trees and trees[id_].wanted for id_ in batch.req_ids):
            return super().sample(hidden_states, batch, grammar_output)
        counts = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        tokens = batch.idx_mapping.new_zeros(batch.num_reqs, 1)
        return SamplerOutput(tokens, None, None, *counts), *counts

    def _read_out(
        self,
        stock_readout: Callable[..., dict[str, torch.Tensor]],
        compute_logits: Callable[[torch.Tensor], torch.Tensor],
        hidden_states: torch.Tensor,
        batch: InputBatch,
        *args: Any,
    ) -> dict[str, torch.Tensor]:
        """Send finished trees' results down vLLM's channel for prompt log-probabilities."""
        finished = stock_readout(compute_logits, hidden_states, batch, *args)
        read_chunks(self._all_chunks, hidden_states, compute_logits)
        first_chunks = (chunk for chunk in self._all_chunks if not chunk.start)
        if rollouts := [c for c in first_chunks if isinstance(c.request.wanted, Rollout)]:
            self._mask([])
            roll_out(self, rollouts, hidden_states, batch)
        for chunk in self._all_chunks:
            if chunk.is_last and chunk.request.results is not None:
                finished[batch.req_ids[chunk.batch_index]] = chunk.request.results
        return finished
