import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from speculative.target.sequence import Speculation
from treepass.messages.payload import take_speculation
from treepass.messages.step import MAX_VERIFIED_ROWS, DraftStep
from treepass.patches import wrap
from treepass.scheduler.tree import TreeScheduler


@dataclass
class _Drafted:
    speculation: Speculation
    grammar_start: int | None = None


class DraftScheduler(TreeScheduler):
    """Keeps room in each step for the longest drafts.

    It runs a step ahead of the text, so it is the ranks that choose the drafts. Room that they
    leave unused counts as rejected tokens.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.dynamic_sd_lookup
        self._max_depths = self.dynamic_sd_lookup
        """By batch size."""
        # vLLM itself would keep room for every request.
        self.dynamic_sd_lookup = [0] * len(self._max_depths)
        self._drafted: dict[str, _Drafted] = {}
        cache = self.kv_cache_manager
        managers = cache.coordinator.single_type_managers
        self._num_draft_states = {
            m: m.num_speculative_blocks for m in managers if isinstance(m, MambaManager)
        }
        if self._num_draft_states:
            wrap(cache, "allocate_slots", self._allocate)

    def _allocate(
        self, stock: Callable[..., object], request: Request, *args: Any, **kwargs: Any
    ) -> object:
        """vLLM holds a recurrent state for each draft token, which a decision has no use for."""
        for manager, count in self._num_draft_states.items():
            manager.num_speculative_blocks = count if request.max_tokens > 1 else 0
        return stock(request, *args, **kwargs)

    def add_request(self, request: Request) -> None:
        params = request.sampling_params
        speculation = take_speculation(params) if params else None
        # Without overlap, vLLM builds a grammar's masks before the ranks have the drafts.
        can_mask = self.scheduler_config.async_scheduling or not request.use_structured_output
        if params and speculation and can_mask:
            if params.seed is None and speculation.pool:
                # Without one, vLLM may sample by a method whose noise a drafter cannot share.
                params.seed = secrets.randbits(63)
            self._drafted[request.request_id] = _Drafted(speculation)
            self._find_grammar_start(request, [])
        super().add_request(request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._drafted.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if not self._drafted:
            return super().schedule(throttle_prefills)
        max_depth = self._keep_room()
        step = super().schedule(throttle_prefills)
        if not step.total_num_scheduled_tokens:
            return step
        step = DraftStep(**vars(step), max_depth=max_depth)
        for new in step.scheduled_new_reqs:
            if drafted := self._drafted.get(new.req_id):
                step.speculations[new.req_id] = drafted.speculation
                step.cache_salts[new.req_id] = self.requests[new.req_id].cache_salt
        for request_id, drafted in self._drafted.items():
            if drafted.grammar_start is not None:
                step.grammar_starts[request_id] = drafted.grammar_start
        return step

    def _keep_room(self) -> int:
        streams = [r for r in self.running if r.max_tokens > 1 and not r.is_prefill_chunk]
        max_depth = self._max_depths[len(streams)]
        for request in streams:
            if drafted := self._drafted.get(request.request_id):
                options = drafted.speculation.options
                num_rows = min(max_depth, options.max_depth)
                if num_rows and len(streams) * (num_rows + options.paths) <= MAX_VERIFIED_ROWS:
                    num_rows = min(num_rows + options.paths - 1, self.num_spec_tokens)
                request.spec_token_ids = [-1] * num_rows
        return max_depth

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        self._find_grammar_start(request, new_token_ids)
        return super()._update_request_with_output(request, new_token_ids, is_stale)

    def _find_grammar_start(self, request: Request, new_tokens: list[int]) -> None:
        drafted = self._drafted.get(request.request_id)
        if drafted and drafted.grammar_start is None and request.use_structured_output:
            offset, _ = self.structured_output_manager._get_constraint_bounds(request, new_tokens)
            if offset <= len(new_tokens):
                drafted.grammar_start = request.num_tokens + offset

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if any(counts := model_runner_output.num_drafted_tokens_per_req or ()):
            num_drafted = dict(zip(model_runner_output.req_ids, counts, strict=True))
            for output in (output for batch in outputs.values() for output in batch.outputs):
                if count := num_drafted.get(output.request_id):
                    # For `UsageTracker`, which alone knows where a stop string cuts the tokens.
                    output.spec_decode_metrics = RequestSpecDecodeMetrics(0, [], count)
        return outputs

    def update_draft_token_ids(self, *_: Any) -> None:
        """The next step's drafts do not exist yet."""


class AsyncDraftScheduler(DraftScheduler, AsyncScheduler):
    pass
