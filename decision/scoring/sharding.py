"""A request's contexts under one plan: tokenised, cut into shards and scored."""

from collections.abc import Iterable, Sequence

import numpy as np

from decision.errors import DecisionError
from decision.prompt.tokenize import Context
from decision.request import DecisionRequest
from decision.scoring.executor import Executor, JobProgress
from decision.scoring.plan import Plan
from decision.scoring.rounds import ContextRounds
from decision.scoring.scores import ContextScores
from tokentree import Scores, Shard


class TokenizedBatch:
    def __init__(
        self,
        plan: Plan,
        request: DecisionRequest,
        contexts: dict[int, Context],
        cache_salt: str | None,
    ) -> None:
        """`contexts` are keyed by their index in the request."""
        self.plan, self.contexts = plan, contexts
        self._request, self._cache_salt = request, cache_salt
        self.num_rounds = 0
        self._cached_lengths: list[int] = []

    @property
    def num_cached_tokens(self) -> int:
        return min(self.plan.prompt.num_shared_tokens, min(self._cached_lengths, default=0))

    def count_tokens(self, indices: Iterable[int]) -> int:
        return len(self.plan.prompt.prefix) + sum(map(self._cost, indices))

    def split(self, indices: Iterable[int], shard_tokens: int) -> list[list[int]]:
        """Consecutive contexts of at most `shard_tokens` together, or one larger context alone."""
        shards: list[list[int]] = []
        room = 0
        for index in indices:
            if not shards or self._cost(index) > room:
                shards.append([])
                room = shard_tokens
            shards[-1].append(index)
            room -= self._cost(index)
        return shards

    async def score(
        self, indices: list[int], number: int, executor: Executor, job: JobProgress
    ) -> dict[int, ContextScores | DecisionError]:
        """One shard's contexts, through all the rounds that their greedy fields take."""
        ongoing = {i: ContextRounds(self.plan, self.contexts[i], self._request) for i in indices}
        failures: dict[int, ContextScores | DecisionError] = {}
        while queries := {i: rounds.query for i, rounds in ongoing.items() if rounds.query}:
            contexts = [self.contexts[index].tokens for index in queries]
            shard = Shard(self.plan.prompt.prefix, contexts, [*queries.values()], self._cache_salt)
            outcomes: Sequence[Scores | DecisionError]
            try:
                outcomes = await executor.score(shard, number, job)
                job.advance(sum(shard.costs))
            except DecisionError as error:
                outcomes = [error] * len(queries)
            for position, index in enumerate(queries):
                if failure := self._record(index, ongoing[index], outcomes[position]):
                    del ongoing[index]
                    failures[index] = failure
        return failures | {index: rounds.read() for index, rounds in ongoing.items()}

    def _cost(self, index: int) -> int:
        return len(self.contexts[index].tokens) + self.plan.max_rows

    def _record(
        self, index: int, rounds: ContextRounds, outcome: Scores | DecisionError
    ) -> DecisionError | None:
        if isinstance(outcome, DecisionError):
            return outcome
        if not np.isfinite(outcome.logprobs).all():
            return DecisionError(f"contexts[{index}]: the model gave scores that are not finite")
        if rounds.num_rounds == 0:
            self._cached_lengths.append(outcome.num_cached_tokens)
        rounds.record(outcome)
        self.num_rounds = max(self.num_rounds, rounds.num_rounds)
        return None
