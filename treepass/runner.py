from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from treepass.batch import TreeChunk, TreeRequest, find_chunks, place_by_depth
from treepass.kernel import TreeTiles, attend_tree_rows
from treepass.obstacles import find_obstacles
from treepass.payload import find_payload
from treepass.readout import read_chunks


class TreeRunner(GPUModelRunner):
    """vLLM's model runner, with three changes for tree rows: positions, attention and readout."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.tree_requests: dict[str, TreeRequest] = {}
        self.tree_chunks: list[TreeChunk] = []
        """This step's rows that need a tree mask. A chain is plain text, and needs none."""
        self._all_chunks: list[TreeChunk] = []
        self.slot_mapping = self._block_table = torch.empty(0)
        self._tiles: TreeTiles | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if readout := self.prompt_logprobs_worker:
            stock = readout.compute_prompt_token_id_logprobs
            readout.compute_prompt_token_id_logprobs = partial(self._read_out, stock)  # type: ignore[method-assign]

    def enable_tree_pass(self) -> list[str]:
        """Hook the model for trees, or return the obstacles and leave it as it is."""
        if obstacles := find_obstacles(self):
            return obstacles
        for layer in get_layers_from_vllm_config(self.vllm_config, Attention).values():
            layer.impl.forward = partial(self.attend, layer.impl.forward)  # type: ignore[method-assign]
        return []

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
        # A one-token chunk looks like a decode, whose full CUDA graph would skip `attend`.
        return state._replace(decode_graph_eligible=False), None

    def prepare_attn(
        self, input_batch: InputBatch
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        # Cache slots follow the packed order, so they are mapped before positions change.
        block_tables, slot_mappings = super().prepare_attn(input_batch)
        self._all_chunks = (
            find_chunks(input_batch, self.tree_requests) if self.tree_requests else []
        )
        if chunks := [chunk for chunk in self._all_chunks if not chunk.request.tree.is_chain]:
            place_by_depth(input_batch.positions, chunks)
            self.tree_chunks = chunks
            self._block_table, self.slot_mapping = block_tables[0], slot_mappings[0]
        return block_tables, slot_mappings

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
        if self.tree_chunks:
            if self._tiles is None:
                group_size = layer.num_heads // layer.num_kv_heads
                self._tiles = TreeTiles.cut(self.tree_chunks, self._block_table, group_size)
            attend_tree_rows(query, kv_cache, output, layer.impl.scale, self._tiles)
        return output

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
        for chunk in self._all_chunks:
            if chunk.is_last and chunk.request.results is not None:
                finished[batch.req_ids[chunk.batch_index]] = chunk.request.results
        self._all_chunks, self.tree_chunks, self._tiles = [], [], None
        return finished
