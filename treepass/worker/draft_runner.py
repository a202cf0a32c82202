from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from treepass.obstacles import list_layers
from treepass.step import find_drafts
from treepass.worker.batch import TreeRequest
from treepass.worker.runner import TreeRunner
from treepass.worker.speculator import RelayedSpeculator
from treepass.worker.verifier import Verifier


class DraftRunner(TreeRunner):
    """Feeds each step the drafts that the scheduler sent, and keeps their accepted paths."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if isinstance(self.speculator, RelayedSpeculator):
            assert self.sampler is not None
            assert self.speculative_config is not None
            self.rejection_sampler = Verifier(self.sampler, self.speculative_config, self.device)

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        """The one place where drafts, of any source and shape, become a step's inputs."""
        super().update_requests(scheduler_output)
        verifier = self.rejection_sampler
        if not (isinstance(verifier, Verifier) and scheduler_output.scheduled_spec_decode_tokens):
            return
        verifier.drafts = drafts = find_drafts(scheduler_output)
        slots = [self.req_states.req_id_to_index[request_id] for request_id in drafts]
        tokens = np.full((len(drafts), self.num_speculative_steps), -1)
        for row, slot, (request_id, draft) in zip(tokens, slots, drafts.items(), strict=True):
            row[: len(draft.tree)] = draft.tree.tokens
            if not draft.tree.is_chain:
                # The text's last token is computed in this same step, as a plain row.
                text_len = int(self.req_states.num_computed_tokens_np[slot]) + 1
                self.tree_requests[request_id] = TreeRequest(draft.tree, text_len)
        rows = async_tensor_h2d(slots, self.device, torch.int64)
        self.req_states.draft_tokens[rows] = async_tensor_h2d(tokens, self.device, torch.int64)

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        verifier = self.rejection_sampler
        if isinstance(verifier, Verifier) and input_batch.num_draft_tokens:
            moves = [
                (index, text_len + row, text_len + row - offset)
                for index, (text_len, verdict) in enumerate(
                    zip(input_batch.num_computed_tokens_np + 1, verifier.verdicts, strict=False)
                )
                for row, offset in zip(verdict.rows, verdict.kv_offsets, strict=True)
                if offset
            ]
            if moves:
                self._move_kv(np.array(moves).T)
            for request_id in verifier.drafts:
                self.tree_requests.pop(request_id, None)
        return sampled

    def _move_kv(self, moves: np.ndarray) -> None:
        """`moves` holds requests of this step, their tokens to move, and where to move them."""
        on_device = async_tensor_h2d(moves, self.device, torch.int64)
        requests, tokens = on_device[0], on_device[1:]
        places: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for layer in list_layers(self):
            if isinstance(layer, Attention) and not layer.kv_sharing_target_layer_name:
                table, cache = self.attention.block_tables[layer.layer_name], layer.kv_cache
                if (key := table.data_ptr()) not in places:
                    places[key] = table[requests, tokens // cache.shape[2]], tokens % cache.shape[2]
                (from_blocks, to_blocks), (from_slots, to_slots) = places[key]
                cache[to_blocks, :, to_slots] = cache[from_blocks, :, from_slots]
