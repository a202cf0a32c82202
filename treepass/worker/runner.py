from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from treepass.messages.payload import find_num_layers, find_payload
from treepass.patches import wrap
from treepass.worker.batch import TreeChunk, TreeRequest, find_chunks, place_by_depth
from treepass.worker.cache_views import view_for_copying
from treepass.worker.graphs import TreeGraphs
from treepass.worker.layers.attention import KernelAttention, TreeAttention
from treepass.worker.layers.convolution_kernel import convolve
from treepass.worker.layers.recurrence import RECURRENT_LAYERS, RecurrenceKernels, TreeRecurrence
from treepass.worker.layers.scan_kernel import scan
from treepass.worker.metadata import mend_builders
from treepass.worker.obstacles import find_obstacles, list_layers
from treepass.worker.precompile import start_compiling_sampler
from treepass.worker.readout import join_results, read_chunks
from treepass.worker.taps import Taps
from treepass.worker.whole_steps import WholeSteps


class TreeRunner(GPUModelRunner):
    """vLLM's model runner, with three changes for tree rows: positions, layers and readout."""

    attention_class: type[TreeAttention] = KernelAttention
    recurrence_kernels = RecurrenceKernels(convolve, scan)

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.tree_requests: dict[str, TreeRequest] = {}
        self._all_chunks: list[TreeChunk] = []
        self._copied_views: list[torch.Tensor] | None = None
        self._recurrence = TreeRecurrence(self, self.recurrence_kernels)
        self._whole_steps = WholeSteps(self, self._recurrence)
        self._sampler_compiled: Future[None] | None = None
        self.obstacles: list[str] = []
        """All that stops it from running the tree pass exactly."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.device.type == "cuda" and self.is_last_pp_rank:
            self._sampler_compiled = start_compiling_sampler(self.vocab_size, self.device)
        for layer in list_layers(self):
            if type(layer) in RECURRENT_LAYERS:
                self._recurrence.attach(layer)
        config = self.model_config
        num_layers, width = config.get_total_num_hidden_layers(), config.get_hidden_size()
        self.taps = Taps(self.get_model(), num_layers, width)
        wrap(self.model_state, "prepare_attn", self._whole_steps.build_metadata)
        if readout := self.prompt_logprobs_worker:
            wrap(readout, "compute_prompt_token_id_logprobs", self._read_out)

    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        if self._sampler_compiled:
            self._sampler_compiled.result()
        super()._dummy_sampler_run(hidden_states)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this before it captures graphs: once to measure them, and once for good."""
        super().initialize_kv_cache(*args, **kwargs)
        mend_builders(self.attn_groups)
        self.obstacles = find_obstacles(self)
        layers = [layer for layer in list_layers(self) if isinstance(layer, Attention)]
        self.attention = self.attention_class(self, [] if self.obstacles else layers)
        self._recurrence.find_states()
        if not self.obstacles:
            self._whole_steps.allow()
            self.cudagraph_manager = TreeGraphs(self, self._whole_steps)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        # A preempted request comes back through here, and starts afresh.
        for new in scheduler_output.scheduled_new_reqs:
            if payload := find_payload(new.sampling_params):
                context_len = new.prompt_len - len(payload.tree)
                self.tree_requests[new.req_id] = TreeRequest(
                    payload.tree, context_len, payload.wanted, find_num_layers(new.sampling_params)
                )

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        # A context that ends a hybrid's prefix inside a block copies that block.
        if scheduler_output.kv_cache_block_copies:
            self._prepare_copying()
        super().update_requests(scheduler_output)

    def copy_blocks(self, copies: Sequence[Sequence[int]]) -> None:
        """Each is a source and a destination."""
        if copies:
            self._prepare_copying()
            copy_kv_cache_blocks_inplace(self.kv_caches, self.kv_cache_config.num_blocks, copies)  # type: ignore[arg-type]

    def _prepare_copying(self) -> None:
        if self.kv_caches is not self._copied_views:
            self.kv_caches = self._copied_views = view_for_copying(self.kv_caches)

    def _remove_request(self, req_id: str) -> bool:
        self.tree_requests.pop(req_id, None)
        return super()._remove_request(req_id)

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        state, uniform_len = super().gather_batch_req_state(scheduler_output, dummy_run)
        self._whole_steps.step = None
        if state is None or self.tree_requests.keys().isdisjoint(state.req_ids):
            return state, uniform_len
        trees = [self.tree_requests.get(request_id) for request_id in state.req_ids]
        self.taps.begin_step(trees)
        if not scheduler_output.mamba_prefill_checkpoints:
            self._whole_steps.recognise(state, self.tree_requests)
        # A one-token chunk looks like a decode, whose graph and fused layers know no trees.
        if (as_decode := state.prefill_runs_as_decode_np) is not None:
            as_decode &= [not request or request.tree.is_chain for request in trees]
        return state._replace(decode_graph_eligible=False), None

    def prepare_attn(
        self, input_batch: InputBatch
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        # Cache slots follow the packed order, so they are mapped before positions change.
        prepared = super().prepare_attn(input_batch)
        self._all_chunks = (
            find_chunks(input_batch, self.tree_requests) if self.tree_requests else []
        )
        # A chain is plain text, and needs no mask.
        chunks = [chunk for chunk in self._all_chunks if not chunk.request.tree.is_chain]
        if chunks:
            place_by_depth(input_batch.positions, chunks)
            self._restore_windows(input_batch, [chunk for chunk in chunks if chunk.start])
        self.attention.prepare(input_batch, chunks)
        self.taps.prepare(self._all_chunks)
        self._whole_steps.prepare(self._all_chunks if self._whole_steps.step else chunks)
        return prepared

    def forget_trees(self, batch: InputBatch) -> None:
        """For a pass that vLLM's scheduler has not planned."""
        self.attention.prepare(batch, [])
        self._whole_steps.pretend(None)

    def _restore_windows(self, batch: InputBatch, resumed: list[TreeChunk]) -> None:
        """vLLM blanks the blocks behind a window that starts at a step's first row. A later row
        of a tree may be nearer the root, and look further back."""
        if resumed and self.block_tables.has_sliding_window_groups:
            num_computed = self.req_states.num_computed_tokens.gpu.clone()
            for chunk in resumed:
                num_computed[batch.idx_mapping_np[chunk.batch_index]] -= chunk.start
            self.block_tables.gather_block_tables(
                batch.idx_mapping, batch.num_reqs_after_padding, num_computed_tokens=num_computed
            )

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
        for chunk in self._all_chunks:
            if chunk.is_last and (results := join_results(chunk.request)) is not None:
                finished[batch.req_ids[chunk.batch_index]] = results
        return finished
