from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from speculative.proposal import Proposal
from treepass.config.obstacles import has_recurrent_layers
from treepass.messages.step import DraftStep
from treepass.patches import wrap
from treepass.worker.batch import TreeRequest
from treepass.worker.drafting import Drafting
from treepass.worker.obstacles import list_layers
from treepass.worker.runner import TreeRunner
from treepass.worker.speculator import IdleSpeculator
from treepass.worker.transfer import upload
from treepass.worker.verifier import Verifier

_Shared = TypeVar("_Shared")


class DraftRunner(TreeRunner):
    """Puts drafts into steps, and keeps their accepted paths.

    A draft continues the last step's tokens. So that a GPU does not idle while the next step is
    prepared, only the number of its rows is fixed at first, and the tokens are written last.
    """

    steps_overlap = True
    drafting: Drafting | None = None
    """On the first rank."""
    _verifier: Verifier | None = None
    _is_draft_due = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if not isinstance(self.speculator, IdleSpeculator):
            return
        assert self.sampler is not None
        assert self.speculative_config is not None
        self._verifier = Verifier(self.sampler, self.speculative_config, self.device)
        self.rejection_sampler = self._verifier
        wrap(self.model_state, "prepare_attn", self._end_preparing)
        if get_tp_group().is_first_rank:
            self.drafting = Drafting(self.vocab_size, self.max_model_len, self.steps_overlap)

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if self._verifier:
            scheduler_output = self._fit_to_drafts(scheduler_output, self._verifier)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def _fit_to_drafts(self, step: SchedulerOutput, verifier: Verifier) -> SchedulerOutput:
        takes_trees = not (self.obstacles or has_recurrent_layers(self.model_config))
        num_rows = self.drafting.plan(step, takes_trees) if self.drafting else {}
        verifier.proposals = {}
        # vLLM's warm-up writes steps of its own.
        if not (isinstance(step, DraftStep) and (room := step.scheduled_spec_decode_tokens)):
            return step
        # A tree's shape decides how a step is prepared. On a CPU, each row costs time.
        may_branch = bool(self.drafting and self.drafting.may_branch)
        num_rows, is_early = _share((num_rows, may_branch or not self.steps_overlap))
        if num_rows and is_early:
            verifier.proposals = self._propose()
            num_rows = {id_: len(p.tokens) for id_, p in verifier.proposals.items() if p.chain}
        self._is_draft_due = bool(num_rows) and not is_early
        counts = dict(step.num_scheduled_tokens)
        for request_id, placeholders in room.items():
            counts[request_id] += num_rows.get(request_id, 0) - len(placeholders)
        return replace(
            step,
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
            scheduled_spec_decode_tokens={id_: [-1] * count for id_, count in num_rows.items()},
        )

    def _propose(self) -> dict[str, Proposal]:
        return _share(self.drafting.propose() if self.drafting else {})

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().update_requests(scheduler_output)
        for request_id, proposal in self._verifier.proposals.items() if self._verifier else ():
            if proposal.alternatives:
                # The scheduler's count takes the last step's room for accepted tokens. The text's
                # last token is computed in this same step, as a plain row.
                slot = self.req_states.req_id_to_index[request_id]
                self.req_states.num_computed_tokens_np[slot] = proposal.text_len - 1
                self.tree_requests[request_id] = TreeRequest(proposal.packed[0], proposal.text_len)

    def _end_preparing(
        self, prepare_attn: Callable[..., Any], batch: InputBatch, *args: Any, **kwargs: Any
    ) -> Any:
        """This is the last that vLLM prepares before it reads the step's tokens."""
        metadata = prepare_attn(batch, *args, **kwargs)
        if batch.num_draft_tokens:
            self._write_drafts(batch, cast(Verifier, self._verifier))
        return metadata

    def _write_drafts(self, batch: InputBatch, verifier: Verifier) -> None:
        """Rows that a draft leaves empty get token 0, and are never accepted."""
        assert batch.num_draft_tokens_per_req is not None
        counts = batch.num_draft_tokens_per_req.tolist()
        ends = batch.query_start_loc_np[1 : 1 + len(counts)].tolist()
        rows = [r for end, count in zip(ends, counts, strict=True) for r in range(end - count, end)]
        places = upload(np.array(rows), self.device)
        # From here to the forward pass, the device is idle.
        if self._is_draft_due:
            verifier.proposals, self._is_draft_due = self._propose(), False
        tokens: list[int] = []
        for request_id, count in zip(batch.req_ids, counts, strict=True):
            drafted = proposal.tokens if (proposal := verifier.proposals.get(request_id)) else []
            tokens += drafted + [0] * (count - len(drafted))
        batch.input_ids.index_copy_(0, places, upload(np.array(tokens, np.int32), self.device))

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """For the masks of grammars, between a step's forward pass and its sampling."""
        if not self._verifier:
            return super().take_draft_token_ids()
        proposals = self._verifier.proposals
        return DraftTokenIds(list(proposals), [list(p.tokens) for p in proposals.values()])

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        speculation = self.speculator, self.num_speculative_steps
        try:
            output = super().sample_tokens(grammar_output)
        finally:
            self.speculator, self.num_speculative_steps = speculation
        if self._verifier and self.drafting and isinstance(output, AsyncOutput):
            self.drafting.follow(output)
            result, proposals = output.model_runner_output, self._verifier.proposals
            counts = [len(p.tokens) if (p := proposals.get(id_)) else 0 for id_ in result.req_ids]
            result.num_drafted_tokens_per_req = result.num_verified_tokens_per_req = counts
        return output

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        if not (verifier := self._verifier):
            return sampled
        # For the rest of the step, or vLLM would take time to store and count drafts of its own.
        self.speculator, self.num_speculative_steps = None, 0
        if input_batch.num_draft_tokens:
            trees = [
                (index, proposal.text_len - 1)
                for index, id_ in enumerate(input_batch.req_ids)
                if (proposal := verifier.proposals.get(id_)) and self.tree_requests.pop(id_, None)
            ]
            if trees:
                requests, starts = async_tensor_h2d(np.array(trees).T.copy(), self.device)
                self._move_kv(requests, starts + verifier.last_moves[:, requests])
        return sampled

    def _move_kv(self, requests: torch.Tensor, tokens: torch.Tensor) -> None:
        """For some requests of this step, `tokens` holds one to move, and then where to."""
        places: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for layer in list_layers(self):
            if isinstance(layer, Attention) and not layer.kv_sharing_target_layer_name:
                table, cache = self.attention.block_tables[layer.layer_name], layer.kv_cache
                if (key := table.data_ptr()) not in places:
                    places[key] = table[requests, tokens // cache.shape[2]], tokens % cache.shape[2]
                (from_blocks, to_blocks), (from_slots, to_slots) = places[key]
                cache[to_blocks, :, to_slots] = cache[from_blocks, :, from_slots]


def _share(value: _Shared) -> _Shared:
    """The first rank's."""
    return cast(_Shared, get_tp_group().broadcast_object(value))
