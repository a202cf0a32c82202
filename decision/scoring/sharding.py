"""A request's contexts under one plan: tokenised, cut into shards and scored."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from more_itertools import constrained_batches

from decision.images import ImageError
from decision.prompt.tokenize import TokenizedContext
from decision.scoring.executor import Executor, JobProgress
from decision.scoring.lean.lean import Biases
from decision.scoring.plan import Plan
from decision.scoring.rounds import ContextRounds
from decision.scoring.scores import ContextScores
from tokentree.query import TreeQuery
from tokentree.scorer import Scores
from tokentree.shard import Shard
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.request import Task


class TokenizedBatch:
    def __init__(
        self,
        plan: Plan,
        request: Task,
        contexts: dict[int, TokenizedContext],
        cache_salt: str | None,
    ) -> None:
        """`contexts` are keyed by their index in the request."""
        self.plan, self.contexts = plan, contexts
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
        """One shard's contexts, through all the rounds that their greedy fields take."""
        ongoing = {i: ContextRounds(self.plan, self.contexts[i], self._request) for i in indices}
        failures: dict[int, ContextScores | DecisionError] = {}
        reasoning = self.plan.reasoning
        while queries := {i: rounds.query for i, rounds in ongoing.items() if rounds.query}:
            contexts = [ongoing[index].tokens for index in queries]
            images = {n: own for n, i in enumerate(queries) if (own := self.contexts[i].images)}
            shard = self._make_shard(contexts, [*queries.values()], job)
            shard = replace(shard, reasoning=reasoning, images=images)
            reasoning = None  # later rounds follow the same thought
            outcomes: Sequence[Scores | DecisionError]
            try:
                outcomes = await executor.score(shard, number, job)
                job.advance(sum(shard.costs))
            except ImageError as error:
                outcomes = [InvalidRequestError(f"contexts[{indices[0]}] {error.message}")]
            except DecisionError as error:
                outcomes = [error] * len(queries)
            for position, index in enumerate(queries):
                if failure := self._record(index, ongoing[index], outcomes[position]):
                    del ongoing[index]
                    failures[index] = failure
        return failures | {index: rounds.read(self._biases) for index, rounds in ongoing.items()}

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
        return self.contexts[index].num_tokens + self.plan.max_rows

    def _record(
        self, index: int, rounds: ContextRounds, outcome: Scores | DecisionError
    ) -> DecisionError | None:
        if isinstance(outcome, DecisionError):
            return outcome
        if error := check_finite(index, outcome):
            return error
        if rounds.num_rounds == 0:
            self._cached_lengths.append(outcome.num_cached_tokens)
        rounds.record(outcome)
        self.num_rounds = max(self.num_rounds, rounds.num_rounds)
        return None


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
