import secrets
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from speculative.stopwatch import Stopwatch
from treepass.payload import take_speculation
from treepass.scheduler.planner import DraftPlanner, Round
from treepass.scheduler.sequence import DraftedSequence
from treepass.scheduler.tree import TreeScheduler
from treepass.step import DraftStep


class DraftScheduler(TreeScheduler):
    """Puts drafts into steps.

    A draft continues the last step's tokens, so while it drafts, steps run one at a time. At
    depth zero they overlap, as in stock vLLM.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.dynamic_sd_lookup
        vocab_size = self.vllm_config.model_config.get_vocab_size()
        self._planner = DraftPlanner(self.dynamic_sd_lookup, self.max_model_len, vocab_size)
        # vLLM itself is to expect no drafts.
        self.dynamic_sd_lookup = [0] * len(self.dynamic_sd_lookup)
        self._sequences: dict[str, DraftedSequence] = {}
        self._round: Round | None = None
        self._num_in_flight = 0
        self._stopwatch = Stopwatch()

    def add_request(self, request: Request) -> None:
        params = request.sampling_params
        if params and (speculation := take_speculation(params)):
            if params.seed is None:
                # Without one, vLLM may sample by a method whose noise a drafter cannot share.
                params.seed = secrets.randbits(63)
            self._sequences[request.request_id] = DraftedSequence(request, params, speculation)
        super().add_request(request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._sequences.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    @property
    def _is_drafting(self) -> bool:
        return bool(self._round and self._round.pace.depth)

    def should_schedule(self) -> bool:
        return not (self._is_drafting and self._num_in_flight) and super().should_schedule()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._num_in_flight += 1
        if self._round and self._is_drafting:
            step = self._schedule_drafts(self._round, throttle_prefills)
        else:
            step = super().schedule(throttle_prefills)
        if step.total_num_scheduled_tokens:
            self._stopwatch.launch()
        return step

    def _schedule_drafts(self, round_: Round, throttle_prefills: bool) -> SchedulerOutput:
        drafts = self._planner.collect(round_)
        tokens = [draft.tree.tokens.tolist() for draft in drafts.values()]
        super().update_draft_token_ids(DraftTokenIds(list(drafts), tokens))
        step = super().schedule(throttle_prefills)
        for request_id in drafts:
            if sequence := self._sequences.get(request_id):
                # If the step had no room for it, the draft must not meet a later one.
                sequence.request.spec_token_ids = []
        scheduled = {id_: drafts[id_] for id_ in step.scheduled_spec_decode_tokens}
        return DraftStep(**vars(step), drafts=scheduled, depth=round_.pace.depth)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._num_in_flight -= 1
        self._time_round(scheduler_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if isinstance(scheduler_output, DraftStep):
            self._count_drafts(scheduler_output, outputs)
            self._round = None
        if not self._is_drafting:
            self._round = self._plan()
        elif self._round and not self._num_in_flight:
            # The step that was in flight when this round was planned may have ended some.
            self._round.sequences = list(filter(self._has_room, self._round.sequences))
        if self._round and self._is_drafting and not self._num_in_flight:
            self._planner.order(self._round)
        return outputs

    def _plan(self) -> Round | None:
        if not (sequences := list(filter(self._has_room, self._sequences.values()))):
            return None
        return self._planner.plan(sequences, sum(r.max_tokens > 1 for r in self.running))

    def _has_room(self, sequence: DraftedSequence) -> bool:
        is_running = sequence.request.status == RequestStatus.RUNNING
        return is_running and sequence.count_room(self.max_model_len) > 0

    def _time_round(self, step: SchedulerOutput) -> None:
        """Only steps without prefill tell what a depth costs."""
        pace = None
        num_drafted = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        is_decode = step.total_num_scheduled_tokens - num_drafted == len(step.num_scheduled_tokens)
        if self._round and is_decode and not step.scheduled_new_reqs:
            pace = self._round.pace._replace(depth=getattr(step, "depth", 0))
        self._stopwatch.finish(pace, time.perf_counter())

    def _count_drafts(self, step: DraftStep, outputs: dict[int, EngineCoreOutputs]) -> None:
        for output in (output for batch in outputs.values() for output in batch.outputs):
            if tokens := step.scheduled_spec_decode_tokens.get(output.request_id):
                # For `UsageTracker`, which alone knows where a stop string cuts the step's tokens.
                output.spec_decode_metrics = RequestSpecDecodeMetrics(0, [], len(tokens))
                if sequence := self._sequences.get(output.request_id):
                    accepted = output.new_token_ids[:-1]
                    depth = 1 + int(step.drafts[output.request_id].tree.depths[: len(tokens)].max())
                    # A tree's first rows are its chain. Leaving it ends a path as a miss does.
                    has_left_chain = accepted != tokens[: len(accepted)]
                    self._planner.record(sequence, len(accepted), depth + has_left_chain)

    def update_draft_token_ids(self, *_: Any) -> None:
        """The worker's speculator has none."""

    def update_draft_token_ids_in_output(self, *_: Any) -> None:
        """Likewise."""


class AsyncDraftScheduler(DraftScheduler, AsyncScheduler):
    pass
