"""An engine as the draft loop's model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.utils import random_uuid
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from speculative.drafter.chances import Guesses
from speculative.drafter.recent import RecentTime
from speculative.drafter.sequence import DraftBranch, OpenSequence, extend_branches
from speculative.protocol import SequenceState
from treepass.drafter.blocks import BranchBlocks
from treepass.drafter.grammar import GrammarMatcher
from treepass.drafter.passes import plan_passes
from treepass.drafter.scheduler import ReadingScheduler
from treepass.messages.rollout import BlockWork, Rollout, RolloutResult

# Up to so many rows and keys, a pass is bound by reading the weights.
_FREE_ROWS, _FREE_KEYS, _CPU_FREE_ROWS = 64, 48_000, 6
# A draft need not be exact, so a repetition penalty looks back only so far.
_PENALISED_TOKENS = 1024
# A new text must leave room for so many states of a recurrent model.
_ROOM_STATES = 16


class EngineModel:
    """Reads a text as an ordinary request, through the prefix cache, and then keeps its blocks."""

    def __init__(self, core: EngineCore, wake: Callable[[], None]) -> None:
        self._core, self._wake = core, wake
        self._scheduler = cast(ReadingScheduler, core.scheduler)
        self._scheduler.on_finish = self._keep_blocks
        self._blocks = BranchBlocks(self._scheduler)
        self._max_rows = core.vllm_config.scheduler_config.max_num_seqs
        self._vocab_size = core.vllm_config.model_config.get_vocab_size()
        self.max_len = self._scheduler.max_model_len
        self._pass_time = RecentTime()
        self._reading: dict[str, OpenSequence] = {}
        """By the id of the request."""
        self._read: set[OpenSequence] = set()
        self._matchers: dict[OpenSequence, GrammarMatcher] = {}

    @property
    def pass_s(self) -> float:
        return self._pass_time.seconds

    @property
    def has_read(self) -> bool:
        return any(map(self._is_compiled, self._read))

    @property
    def is_only_reading(self) -> bool:
        return bool(self._reading) and self._scheduler.requests.keys() <= self._reading.keys()

    def count_free_rows(self, sequences: Sequence[OpenSequence]) -> int:
        if current_platform.is_cpu():
            return _CPU_FREE_ROWS
        mean_len = sum(len(sequence.text) for sequence in sequences) // len(sequences)
        return min(_FREE_ROWS, _FREE_KEYS // mean_len, self._max_rows)

    def start_reading(self, sequence: OpenSequence) -> None:
        texts = (s.text for s in (sequence, *self._reading.values()))
        needs = (self._blocks.count_blocks(len(text), _ROOM_STATES) for text in texts)
        if sum(needs) > self._blocks.num_free:
            return
        if (grammar := sequence.request.grammar) and sequence not in self._matchers:
            matcher = GrammarMatcher(self._core.structured_output_manager, grammar)
            matcher.compiled.add_done_callback(lambda _: self._wake())
            self._matchers[sequence] = matcher
        # The last token is left for the pass that samples the first guess.
        text = [
            token if token < self._vocab_size else 0
            for token in sequence.text[:-1] or sequence.text
        ]
        request = Request(
            random_uuid(),
            text,
            SamplingParams(max_tokens=1, temperature=0, detokenize=False),
            None,
            cache_salt=sequence.request.cache_salt,
            block_hasher=self._core.request_block_hasher,
        )
        self._reading[request.request_id], sequence.state = sequence, SequenceState.READING
        self._core.add_request(request)

    def _keep_blocks(self, request: Request) -> None:
        if not (sequence := self._reading.pop(request.request_id, None)):
            return
        if request.status != RequestStatus.FINISHED_LENGTH_CAPPED:
            sequence.state = SequenceState.UNREAD
            return
        blocks = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        self._blocks.take_over(sequence, blocks, request.num_prompt_tokens)
        sequence.rewind(request.num_prompt_tokens)
        self._read.add(sequence)

    def finish_reading(self) -> None:
        for sequence in list(filter(self._is_compiled, self._read)):
            self._read.remove(sequence)
            sequence.state = SequenceState.READY

    def _is_compiled(self, sequence: OpenSequence) -> bool:
        return sequence not in self._matchers or self._matchers[sequence].compiled.done()

    def roll_out(self, branches: Sequence[DraftBranch], depth: int, min_chance: float) -> None:
        branches = self._make_room(branches, depth)
        for start in range(0, len(branches), self._max_rows):
            batch = branches[start : start + self._max_rows]
            if any(branch.sequence in self._matchers for branch in batch):
                self._run_singly(batch, depth, min_chance)
            else:
                self._run(batch, depth, min_chance)

    def _run_singly(self, branches: Sequence[DraftBranch], depth: int, min_chance: float) -> None:
        """A grammar's next mask depends on the token just sampled."""
        reach = np.ones(len(branches))
        for _ in range(depth):
            reach *= self._run(branches, 1, min_chance).chances[:, 0, 0]
            if reach.mean() < min_chance:
                return

    def _make_room(self, branches: Sequence[DraftBranch], depth: int) -> Sequence[DraftBranch]:
        """Where the cache is short, corrections go first, and then the last sequences."""

        def fits() -> bool:
            counts = Counter(branch.length - branch.num_computed + depth for branch in branches)
            needs = (count * self._blocks.count_blocks(n, n) for n, count in counts.items())
            return sum(needs) <= self._blocks.num_free

        if fits():
            return branches
        for branch in branches:
            branch.sequence.corrections = []
        branches = [branch for branch in branches if branch is branch.sequence.chain]
        while not fits():
            self.forget(branches.pop().sequence)
        return branches

    def _run(self, branches: Sequence[DraftBranch], depth: int, min_chance: float) -> Guesses:
        work = BlockWork()
        samplings = [branch.sequence.request.sampling for branch in branches]
        rollout = Rollout(
            work,
            self._blocks.make_tables(branches, depth, work),
            *plan_passes(branches, depth, self._blocks, self._max_rows, self._vocab_size),
            samplings,
            [branch.rank for branch in branches],
            min(branch.sequence.request.vocab_size for branch in branches),
            max(branch.sequence.num_candidates for branch in branches),
            any(branch.sequence.request.with_distribution for branch in branches),
            min_chance,
            penalised={
                index: branch.sequence.text[-_PENALISED_TOKENS:] + branch.tokens
                for index, branch in enumerate(branches)
                if samplings[index].repetition_penalty != 1
            },
            masks={
                index: mask
                for index, branch in enumerate(branches)
                if (matcher := self._matchers.get(branch.sequence))
                and (mask := matcher.make_mask(branch)) is not None
            },
        )
        result: RolloutResult = self._core.collective_rpc("roll_out", args=(rollout,))[0]
        self._pass_time.record(result.pass_s)
        return extend_branches(branches, result.candidates, result.logprobs)

    def keep_chain(self, sequence: OpenSequence) -> None:
        self._blocks.keep_chain(sequence)

    def forget(self, sequence: OpenSequence) -> None:
        for request_id in [id_ for id_, reader in self._reading.items() if reader is sequence]:
            self._core.abort_requests([request_id])
        self._read.discard(sequence)
        self._matchers.pop(sequence, None)
        self._blocks.release(sequence)
        sequence.rewind(0)
        sequence.state = SequenceState.UNREAD
