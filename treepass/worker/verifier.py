"""Takes the place of vLLM's rejection sampler, which assumes a chain, and is biased by drafts
that were sampled with the target's own noise."""

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample import sampler as sampling
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from speculative.proposal import Proposal
from treepass.worker.sampling import steer_by_rejection
from treepass.worker.transfer import upload

_NO_DRAFT = Proposal(0, [])


class Verifier(RejectionSampler):
    """Samples the target at every row, and keeps the path on which the draft agrees.

    It never waits for the device.
    """

    proposals: dict[str, Proposal] = {}  # noqa: RUF012
    """This step's, set by the runner."""
    last_moves: torch.Tensor
    """For the runner, [2, request]: the last accepted row, and its place in the accepted path.
    Both count from the text's last token. The path's other rows are in place."""

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, draft_logits: object = None
    ) -> SamplerOutput:
        batch = input_batch
        proposals = [self.proposals.get(request_id, _NO_DRAFT) for request_id in batch.req_ids]
        choices = self._choose(logits, batch, proposals)

        paths = self._list_paths(proposals, batch.cu_num_logits_np[:-1])
        path_rows, path_tokens = upload(paths, logits.device)
        chosen = choices[path_rows]
        num_accepted = (chosen != path_tokens).max(2).indices
        if has_trees := paths.shape[2] > 1:
            num_accepted, best = num_accepted.max(1)
            requests, firsts = torch.arange(batch.num_reqs, device=best.device), path_rows[:, 0, 0]
            chosen, last_rows = chosen[requests, best], path_rows[requests, best, num_accepted]
            self.last_moves = torch.stack([last_rows - firsts, num_accepted])
        counts = get_num_sampled_and_rejected(
            num_accepted.view(-1).int().add_(1),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.sampler.req_states.prefill_len.gpu,
        )
        output = SamplerOutput(chosen.view(batch.num_reqs, -1), None, None, *counts)
        if dims := self.sampler.get_logprobs_dims(batch.idx_mapping_np):
            if has_trees:
                # vLLM reads a request's tokens from the first of its rows.
                order = torch.arange(len(logits), device=logits.device)
                order[firsts + num_accepted] = last_rows
                logits, choices = logits[order], choices[order]
            output.logprobs_tensors = compute_topk_scores(
                logits,
                dims[0],
                choices,
                batch.cu_num_logits_np.tolist(),
                self.sampler.logprob_token_ids_state,
                batch.expanded_idx_mapping,
                dims[1],
            )
        return output

    def _list_paths(self, proposals: list[Proposal], first_rows: np.ndarray) -> np.ndarray:
        """[2, request, path, depth]: the row to sample at, and the token that must come of it.

        Every path ends in a token that cannot come.
        """
        num_paths = 1 + max(len(proposal.alternatives) for proposal in proposals)
        width = 1 + self.num_speculative_steps
        rows: list[list[int]] = []
        tokens: list[list[int]] = []
        for proposal in proposals:
            drafted, own = proposal.tokens, proposal.path_rows
            for path in (*own, *[()] * (num_paths - len(own))):
                padding = [-1] * (width - len(path))
                rows.append([-1, *path, *padding[1:]])
                tokens.append([drafted[row] for row in path] + padding)
        paths = np.array([rows, tokens]).reshape(2, len(proposals), num_paths, width)
        paths[0] += 1 + first_rows[:, None, None]
        return paths

    def _choose(
        self, logits: torch.Tensor, batch: InputBatch, proposals: list[Proposal]
    ) -> torch.Tensor:
        # A slice takes the host less time.
        rows = slice(len(logits)) if len(logits) == batch.num_tokens else batch.logits_indices
        states, positions = self.sampler.sampling_states, batch.positions[rows]
        processed = self.sampler.apply_sampling_params(
            logits,
            batch.expanded_idx_mapping,
            batch.idx_mapping,
            batch.idx_mapping_np,
            positions,
            batch.input_ids[rows],
            batch.expanded_local_pos,
            batch.seq_lens_cpu_upper_bound.numpy(),
        )
        for index, proposal in enumerate(proposals):
            if proposal.distribution:
                if processed is logits:  # which log-probabilities are still to be read from
                    processed = logits.to(torch.float32, copy=True)
                first, count = int(batch.cu_num_logits_np[index]), len(proposal.chain)
                processed[first : first + count] = steer_by_rejection(
                    processed[first : first + count],
                    np.array(proposal.chain),
                    proposal.distribution,
                    int(states.seeds.np[batch.idx_mapping_np[index]]),
                    range(proposal.text_len - 1, proposal.text_len - 1 + count),
                )
        return sampling.gumbel_sample(  # type: ignore[attr-defined]
            processed,
            batch.expanded_idx_mapping,
            states.temperature.gpu,
            states.seeds.gpu,
            positions,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.sampler.use_fp64_gumbel,
        )
