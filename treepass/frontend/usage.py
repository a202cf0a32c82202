"""Counts each generation's tokens as they reach the replica, after stop strings have cut them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput


class Yield(NamedTuple):
    """What one step gave one sequence. The last token is the target's own."""

    num_tokens: int
    num_drafted: int
    wait_s: float
    is_first: bool


@dataclass
class Account:
    id: str = field(default_factory=random_uuid)
    num_accepted: int = 0
    num_rejected: int = 0
    opened_at: float = field(default_factory=time.perf_counter)
    last_yield_at: dict[str, float] = field(default_factory=dict)


class Ledger:
    def __init__(self, processor: OutputProcessor, on_yield: Callable[[Yield], None]) -> None:
        self._processor, self._on_yield = processor, on_yield
        self._accounts: dict[str, Account] = {}
        self._stock_process = processor.process_outputs
        processor.process_outputs = self._process  # type: ignore[method-assign, assignment]

    @contextmanager
    def open(self) -> Iterator[Account]:
        """For an OpenAI request that takes the account's id as its `request_id`."""
        account = Account()
        self._accounts[account.id] = account
        try:
            yield account
        finally:
            del self._accounts[account.id]

    def _process(
        self, outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
    ) -> OutputProcessorOutput:
        entries = []
        for output in outputs if self._accounts else ():
            if account := self._find_account(output.request_id):
                drafted = output.spec_decode_metrics
                entries.append((account, output, drafted.num_draft_tokens if drafted else 0))
                output.spec_decode_metrics = None
        processed = self._stock_process(outputs, *args, **kwargs)
        now = time.perf_counter()
        for account, output, num_drafted in entries:
            if num_tokens := len(output.new_token_ids):
                account.num_accepted += num_tokens - 1
                account.num_rejected += max(0, num_drafted - (num_tokens - 1))
                last = account.last_yield_at.get(output.request_id)
                account.last_yield_at[output.request_id] = now
                wait_s = now - (last or account.opened_at)
                self._on_yield(Yield(num_tokens, num_drafted, wait_s, last is None))
        return processed

    def _find_account(self, request_id: str) -> Account | None:
        state = self._processor.request_states.get(request_id)
        # "chatcmpl-ID", or "cmpl-ID-N" for the Nth prompt.
        parts = state.external_req_id.split("-") if state else []
        return self._accounts.get(parts[1]) if len(parts) > 1 else None
