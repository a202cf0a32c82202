"""Takes the place of vLLM's rejection sampler, which assumes a chain, and is biased by drafts
that were sampled with the target's own noise."""

from itertools import pairwise

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample import sampler as sampling
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from speculative import Draft, Verdict
from treepass.worker.sampling import steer_by_rejection

_NO_DRAFT = Draft.of([()])


class Verifier(RejectionSampler):
    """Samples the target at every row, and keeps the path on which the draft agrees."""

    drafts: dict[str, Draft]
    """This step's, set by the runner."""
    verdicts: list[Verdict]
    """Left for the runner, in the batch's order."""

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, draft_logits: object = None
    ) -> SamplerOutput:
        batch, device = input_batch, logits.device
        drafts = [self.drafts.get(request_id, _NO_DRAFT) for request_id in batch.req_ids]
        spans = list(pairwise(batch.cu_num_logits_np.tolist()))
        choices = self._choose(logits, batch, drafts, spans)
        # The next drafts wait for this step's tokens anyway, so the walk can be on the host.
        chosen = choices.tolist()
        self.verdicts = [d.verify(chosen[a:b]) for d, (a, b) in zip(drafts, spans, strict=True)]

        sampled = np.zeros((len(spans), 1 + self.num_speculative_steps), np.int64)
        for row, verdict in zip(sampled, self.verdicts, strict=True):
            row[: len(verdict.tokens)] = verdict.tokens
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            async_tensor_h2d([len(v.tokens) for v in self.verdicts], device, torch.int32),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.sampler.req_states.prefill_len.gpu,
        )
        output = SamplerOutput(
            async_tensor_h2d(sampled, device), None, None, num_sampled, num_rejected
        )
        if dims := self.sampler.get_logprobs_dims(batch.idx_mapping_np):
            # vLLM reads a request's tokens from the first of its rows.
            order = np.arange(len(logits))
            for (first, _), verdict in zip(spans, self.verdicts, strict=True):
                order[first + 1 :][: len(verdict.rows)] += np.array(verdict.kv_offsets, np.int64)
            rows = async_tensor_h2d(order, device)
            output.logprobs_tensors = compute_topk_scores(
                logits[rows],
                dims[0],
                choices[rows],
                batch.cu_num_logits_np.tolist(),
                self.sampler.logprob_token_ids_state,
                batch.expanded_idx_mapping,
                dims[1],
            )
        return output

    def _choose(
        self,
        logits: torch.Tensor,
        batch: InputBatch,
        drafts: list[Draft],
        spans: list[tuple[int, int]],
    ) -> torch.Tensor:
        states, positions = self.sampler.sampling_states, batch.positions[batch.logits_indices]
        processed = self.sampler.apply_sampling_params(
            logits,
            batch.expanded_idx_mapping,
            batch.idx_mapping,
            batch.idx_mapping_np,
            positions,
            batch.input_ids[batch.logits_indices],
            batch.expanded_local_pos,
            batch.seq_lens_cpu_upper_bound.numpy(),
        )
        for index, (draft, (first, stop)) in enumerate(zip(drafts, spans, strict=True)):
            if draft.distribution:
                if processed is logits:  # which log-probabilities are still to be read from
                    processed = logits.to(torch.float32, copy=True)
                count, position = stop - first - 1, int(batch.num_computed_tokens_np[index])
                processed[first : first + count] = steer_by_rejection(
                    processed[first : first + count],
                    draft.tree.tokens[:count],
                    draft.distribution[:count],
                    int(states.seeds.np[batch.idx_mapping_np[index]]),
                    range(position, position + count),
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
