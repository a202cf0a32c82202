"""Counts each generation's tokens as they reach the replica, after stop strings have cut them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor

from treepass.patches import wrap


class StepUsage(NamedTuple):
    """What one step gave one sequence. The last token is the target's own."""

    num_tokens: int
    num_drafted: int
    wait_s: float
    is_first: bool


@dataclass
class RequestUsage:
    id: str = field(default_factory=random_uuid)
    num_accepted: int = 0
    num_rejected: int = 0
    opened_at: float = field(default_factory=time.perf_counter)
    last_step_at: dict[str, float] = field(default_factory=dict)


class UsageTracker:
    def __init__(self, processor: OutputProcessor, on_step: Callable[[StepUsage], None]) -> None:
        self._processor, self._on_step = processor, on_step
        self._usages: dict[str, RequestUsage] = {}
        wrap(processor, "process_outputs", self._process)

    @contextmanager
    def open(self) -> Iterator[RequestUsage]:
        """For an OpenAI request that takes the usage's id as its `request_id`."""
        usage = RequestUsage()
        self._usages[usage.id] = usage
        try:
            yield usage
        finally:
            del self._usages[usage.id]

    def _process(
        self, stock: Callable[..., Any], outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
    ) -> Any:
        entries = []
        for output in outputs if self._usages else ():
            if usage := self._find_usage(output.request_id):
                drafted = output.spec_decode_metrics
                entries.append((usage, output, drafted.num_draft_tokens if drafted else 0))
                output.spec_decode_metrics = None
        processed = stock(outputs, *args, **kwargs)
        now = time.perf_counter()
        for usage, output, num_drafted in entries:
            if num_tokens := len(output.new_token_ids):
                usage.num_accepted += num_tokens - 1
                usage.num_rejected += max(0, num_drafted - (num_tokens - 1))
                last = usage.last_step_at.get(output.request_id)
                usage.last_step_at[output.request_id] = now
                wait_s = now - (last or usage.opened_at)
                self._on_step(StepUsage(num_tokens, num_drafted, wait_s, last is None))
        return processed

    def _find_usage(self, request_id: str) -> RequestUsage | None:
        state = self._processor.request_states.get(request_id)
        # "thought-ID", "chatcmpl-ID", or "cmpl-ID-N" for the Nth prompt.
        parts = state.external_req_id.split("-") if state else []
        return self._usages.get(parts[1]) if len(parts) > 1 else None
