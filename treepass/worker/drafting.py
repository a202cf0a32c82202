"""The first rank's part in speculation: it follows each text, and runs the planner."""

from collections import deque
from dataclasses import replace

import numpy as np
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from speculative.noise import independent_seed
from speculative.proposal import Proposal
from speculative.protocol import DrafterAddress, DraftRequest, Grammar, Sampling
from speculative.target.planner import DraftPlanner
from speculative.target.sequence import DraftedSequence
from treepass.messages.step import DraftStep


class Drafting:
    def __init__(self, vocab_size: int, max_model_len: int, steps_overlap: bool) -> None:
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self.planner = DraftPlanner(steps_overlap)
        self._outputs: deque[tuple[AsyncOutput, list[DraftedSequence | None]]] = deque()
        """Of the steps whose tokens are not yet in the texts."""
        self._awaiting_grammar: dict[str, SamplingParams] = {}
        self._num_rows: dict[str, int] = {}
        self.may_branch = False
        """Whether a draft of the planned step may be a tree."""

    def add_drafter(self, pool: str, address: DrafterAddress) -> bool:
        link = self.planner.pools[pool].add(address)
        link.poll()
        return link.is_up

    def plan(self, step: SchedulerOutput, takes_trees: bool) -> dict[str, int]:
        """For every step. Gives the most draft tokens that each request may get."""
        planner = self.planner
        if not (planner.sequences or isinstance(step, DraftStep)):
            return {}
        for request_id in step.finished_req_ids.union(step.preempted_req_ids or ()):
            planner.remove(request_id)
            self._awaiting_grammar.pop(request_id, None)
        self._read_outputs(wait=False)
        if not isinstance(step, DraftStep):
            planner.plan([], 1, 0, is_decode=False)
            return {}
        self._admit(step, takes_trees)

        room = {id_: len(rows) for id_, rows in step.scheduled_spec_decode_tokens.items()}
        batch_size = len(step.num_scheduled_tokens)
        is_decode = step.total_num_scheduled_tokens == batch_size + sum(room.values())
        sequences = [planner.sequences[request_id] for request_id in room]
        is_decode &= not step.scheduled_new_reqs
        plan = planner.plan(sequences, batch_size, step.max_depth, is_decode)
        depth = plan.pace.depth
        self._num_rows = {
            sequence.id: min(room[sequence.id], depth + _count_alternatives(sequence, step, room))
            for sequence in (sequences if depth else ())
        }
        self.may_branch = any(count > depth for count in self._num_rows.values())
        if planner.takes_turns and not self._outputs:
            # The device is idle already, so the drafter works while vLLM prepares the step.
            planner.ask()
        return self._num_rows

    def propose(self) -> dict[str, Proposal]:
        """Waits for the last step to end, and perhaps for drafters."""
        self._read_outputs(wait=True)
        return self.planner.propose(self._num_rows)

    def follow(self, output: AsyncOutput) -> None:
        if sequences := self.planner.sequences:
            batch = list(map(sequences.get, output.model_runner_output.req_ids))
            self._outputs.append((output, batch))

    def _read_outputs(self, wait: bool) -> None:
        while self._outputs and (wait or self._outputs[0][0].copy_event.query()):
            output, batch = self._outputs.popleft()
            output.copy_event.synchronize()
            sampled = output.sampled_token_ids.tolist(), output.num_sampled_tokens_np.tolist()
            for sequence, tokens, count in zip(batch, *sampled, strict=True):
                if sequence and count:
                    sequence.extend(tokens[:count])

    def _admit(self, step: DraftStep, takes_trees: bool) -> None:
        for new in step.scheduled_new_reqs:
            if speculation := step.speculations.get(new.req_id):
                params = new.sampling_params
                assert params
                assert params.max_tokens
                request = self._make_request(new, params, step, takes_trees)
                max_len = min(self._max_model_len, new.prompt_len + params.max_tokens)
                if params.structured_outputs:
                    self._awaiting_grammar[new.req_id] = params
                    request = self._add_grammar(request, step)
                self.planner.add(DraftedSequence(request, speculation, new.prompt_len, max_len))
        for request_id in self._awaiting_grammar.keys() & step.grammar_starts:
            sequence = self.planner.sequences[request_id]
            sequence.request = self._add_grammar(sequence.request, step)
            self.planner.release(sequence)

    def _add_grammar(self, request: DraftRequest, step: DraftStep) -> DraftRequest:
        if (start := step.grammar_starts.get(request.sequence_id)) is None:
            return request
        params = self._awaiting_grammar.pop(request.sequence_id)
        outputs = params.structured_outputs
        assert outputs
        kind, spec = get_structured_output_key(outputs)
        stop_tokens = frozenset(params.all_stop_token_ids)
        grammar = Grammar(str(outputs._backend), kind.name, spec, stop_tokens, start)
        return replace(request, grammar=grammar)

    def _make_request(
        self,
        new: NewRequestData,
        params: SamplingParams,
        step: DraftStep,
        takes_trees: bool,
    ) -> DraftRequest:
        speculation = step.speculations[new.req_id]
        options, seed, top_k = speculation.options, params.seed or 0, params.top_k
        if with_distribution := options.verification == "rejection" and params.temperature > 0:
            seed = independent_seed(seed)
            top_k = min(top_k, options.top_k) if top_k > 0 else options.top_k
        sampling = Sampling(
            seed,
            params.temperature,
            top_k,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.logit_bias,
        )
        has_tree = takes_trees and speculation.pool and not _depends_on_path(params)
        return DraftRequest(
            new.req_id,
            np.array(new.prefill_token_ids, np.int32),
            sampling,
            options.max_depth,
            self._vocab_size,
            options.paths if has_tree else 1,
            with_distribution,
            step.cache_salts.get(new.req_id),
        )


def _count_alternatives(sequence: DraftedSequence, step: DraftStep, room: dict[str, int]) -> int:
    """The scheduler keeps room for them only in small batches."""
    num_spare_rows = room[sequence.id] - min(step.max_depth, sequence.options.max_depth)
    return max(0, min(sequence.request.paths - 1, num_spare_rows))


def _depends_on_path(params: SamplingParams) -> bool:
    """vLLM's processors for these take the rows before a row to be its text."""
    return bool(
        params.structured_outputs
        or params.bad_words
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.thinking_token_budget is not None
    )
