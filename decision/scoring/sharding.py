"""A request's contexts under one plan: tokenised, cut into shards and scored."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from more_itertools import constrained_batches

from decision.images import ImageError
from decision.prompt.tokenize import TokenizedContext
from decision.scoring.executor import Executor, JobProgress
from decision.scoring.lean.lean import Biases
from decision.scoring.plan import Plan
from decision.scoring.pointing.searches import RowInput
from decision.scoring.rounds import ContextRounds, EvidenceRound
from decision.scoring.scores import ContextScores, EvidenceByField
from tokentree.query import TreeQuery
from tokentree.scorer import Scores
from tokentree.shard import Shard
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer

_Rounds = TypeVar("_Rounds", ContextRounds, EvidenceRound)
# A few milliseconds of work.
_MAX_INLINE_TOKENS = 512


class TokenizedBatch:
    def __init__(
        self,
        plan: Plan,
        request: Task,
        contexts: dict[int, TokenizedContext],
        cache_salt: str | None,
        rows: Mapping[int, RowInput],
    ) -> None:
        """`contexts` are keyed by their index in the request, as are those `rows` that it asks."""
        self.plan, self.contexts, self._rows = plan, contexts, rows
        self._request, self._cache_salt = request, cache_salt
        self.num_rounds = 0
        self._cached_lengths: list[int] = []
        self._biases: Biases = {}

    @property
    def num_cached_tokens(self) -> int:
        return min(self.plan.prompt.num_shared_tokens, min(self._cached_lengths, default=0))

    def count_tokens(self, indices: Iterable[int]) -> int:
        num_probe_rows = sum(len(probe.query.tree) for probe in self.plan.lean.probes)
        return len(self.plan.prompt.prefix) + num_probe_rows + self.count_context_tokens(indices)

    def count_context_tokens(self, indices: Iterable[int]) -> int:
        return sum(map(self._cost, indices))

    async def measure_lean(self, executor: Executor, job: JobProgress) -> None:
        """Before any shard is scored. Raises `DecisionError`."""
        lean = self.plan.lean
        if not self._request.cache_prompt and lean.probes:
            # Or its speed would tell the caller that another request had this schema.
            self._biases = await self._score_probes(executor, job)
            return
        async with lean.lock:
            if lean.biases is None:
                lean.biases = await self._score_probes(executor, job)
        self._biases = lean.biases

    def split(self, indices: Iterable[int], shard_tokens: int) -> Iterable[Sequence[int]]:
        return split_contexts({i: self.contexts[i] for i in indices}, self._cost, shard_tokens)

    async def score(
        self, indices: Sequence[int], number: int, executor: Executor, job: JobProgress
    ) -> dict[int, ContextScores | DecisionError]:
        """One shard's contexts, through all the rounds that their fields take."""

        def begin(index: int) -> ContextRounds:
            return ContextRounds(
                self.plan, self.contexts[index], self._request, self._rows.get(index)
            )

        outcomes = await self._run_rounds(indices, begin, number, executor, job)
        for rounds in outcomes.values():
            if isinstance(rounds, ContextRounds) and rounds.num_rounds:
                self.num_rounds = max(self.num_rounds, rounds.num_rounds)
                self._cached_lengths.append(rounds.num_cached_tokens)
        return {
            index: own.read(self._biases) if isinstance(own, ContextRounds) else own
            for index, own in outcomes.items()
        }

    async def find_evidence(
        self,
        answers: Mapping[int, Mapping[str, FieldAnswer]],
        number: int,
        executor: Executor,
        job: JobProgress,
    ) -> dict[int, EvidenceByField | DecisionError]:
        def begin(index: int) -> EvidenceRound:
            context, row, count = self.contexts[index], self._rows[index], self._request.evidence
            return EvidenceRound(self.plan, context, row, answers[index], count)

        outcomes = await self._run_rounds([*answers], begin, number, executor, job)
        return {
            i: own.read() if isinstance(own, EvidenceRound) else own for i, own in outcomes.items()
        }

    async def _run_rounds(
        self,
        indices: Sequence[int],
        begin: Callable[[int], _Rounds],
        number: int,
        executor: Executor,
        job: JobProgress,
    ) -> dict[int, _Rounds | DecisionError]:
        ongoing: dict[int, _Rounds] = {}
        failures: dict[int, _Rounds | DecisionError] = {}

        def advance(outcomes: Mapping[int, Scores | DecisionError | None]) -> None:
            for index, outcome in with_checkpoints(outcomes.items()):
                try:
                    if outcome is None:
                        ongoing[index] = begin(index)
                    elif isinstance(outcome, DecisionError):
                        failures[index] = outcome
                    elif error := check_finite(index, outcome):
                        failures[index] = error
                    else:
                        ongoing[index].record(outcome)
                except ContextError as problem:
                    failures[index] = InvalidRequestError(f"contexts[{index}] {problem}")
                if index in failures:
                    ongoing.pop(index, None)

        outcomes: Mapping[int, Scores | DecisionError | None] = dict.fromkeys(indices)
        reasoning, is_slow = self.plan.reasoning, self._is_slow_to_ask(indices)
        while True:
            if is_slow:
                await run_in_thread(advance, outcomes)
            else:
                advance(outcomes)
            queries: dict[int, TreeQuery] = {
                index: rounds.query for index, rounds in ongoing.items() if rounds.query
            }
            if not queries:
                return failures | ongoing
            contexts = [ongoing[index].tokens for index in queries]
            images = {n: own for n, i in enumerate(queries) if (own := self.contexts[i].images)}
            shard = self._make_shard(contexts, [*queries.values()], job)
            shard = replace(shard, reasoning=reasoning, images=images)
            reasoning = None  # later rounds follow the same thought
            try:
                outcomes = dict(zip(queries, await executor.score(shard, number, job), strict=True))
                job.advance(sum(shard.costs))
            except ImageError as error:
                outcomes = {
                    indices[0]: InvalidRequestError(f"contexts[{indices[0]}] {error.message}")
                }
            except DecisionError as error:
                outcomes = dict.fromkeys(queries, error)

    def _is_slow_to_ask(self, indices: Sequence[int]) -> bool:
        """Their own branches are tokenised between rounds. A thread costs more than a few do."""
        if not (self._rows and self.plan.pointers):
            return False
        size = sum(self.contexts[i].num_tokens for i in indices) * len(self.plan.fields)
        size += sum(self._rows[index].num_tokens for index in indices) // 4
        return size > _MAX_INLINE_TOKENS or self.plan.pointers.has_slow_searches

    async def _score_probes(self, executor: Executor, job: JobProgress) -> Biases:
        """With reasoning, each has an empty thought."""
        prompt, probes = self.plan.prompt, self.plan.lean.probes
        texts = [probe.text for probe in probes]
        encoded = prompt.encode_contexts(texts, self.plan.max_prompt_tokens, "head")
        contexts = [
            [*own.tokens, *prompt.bridge] for own in encoded if isinstance(own, TokenizedContext)
        ]
        shard = self._make_shard(contexts, [probe.query for probe in probes], job)
        by_probe = await executor.score(shard, 0, job)
        if not all(np.isfinite(scores.logprobs).all() for scores in by_probe):
            raise DecisionError("the model gave scores that are not finite")
        self._cached_lengths += [scores.num_cached_tokens for scores in by_probe]
        return self.plan.lean.estimate([scores.logprobs.astype(np.float64) for scores in by_probe])

    def _make_shard(
        self, contexts: list[list[int]], queries: list[TreeQuery], job: JobProgress
    ) -> Shard:
        prefix = self.plan.prompt.prefix
        return Shard(prefix, contexts, queries, self._cache_salt, adapter=job.model.adapter)

    def _cost(self, index: int) -> int:
        own = self._rows[index].num_tokens if index in self._rows else 0
        return self.contexts[index].num_tokens + self.plan.max_rows + own


def split_contexts(
    contexts: Mapping[int, TokenizedContext], cost: Callable[[int], int], shard_tokens: int
) -> Iterable[Sequence[int]]:
    """Consecutive contexts of at most `shard_tokens` together, or one larger context alone.

    One with images is alone too, as only the engine finds some faults of theirs.
    """

    def measure(index: int) -> int:
        return max(cost(index), shard_tokens if contexts[index].images else 0)

    return constrained_batches(contexts, shard_tokens, get_len=measure, strict=False)


def choose_cache_salt(request: Task) -> str | None:
    """A salt of its own hides the cache from a request, yet its contexts share their prefix."""
    return (request.prompt_cache_key or None) if request.cache_prompt else secrets.token_hex(16)


def check_finite(index: int, scores: Scores) -> DecisionError | None:
    if all(own is None or np.isfinite(own).all() for own in (scores.logprobs, scores.states)):
        return None
    return DecisionError(f"contexts[{index}]: the model gave scores that are not finite")
