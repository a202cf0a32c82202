import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

import numpy as np

from decision.ballot import Ballot
from decision.compiler import Compiler
from decision.errors import DecisionError, ErrorResponse, InvalidRequestError
from decision.limits import Limits
from decision.prompt import Context
from decision.request import DecisionRequest
from decision.response import DecisionResponse, Result, Timings, Usage
from tokentree import Scores, Shard
from tokentree.tasks import map_concurrently

ShardScorer: TypeAlias = Callable[[Shard, int], Awaitable[list[Scores]]]
"""Takes a shard and its number within the job. May raise `DecisionError`."""


class Job:
    """One request, tokenised and within every limit. Making one takes CPU time, and no model."""

    def __init__(self, request: DecisionRequest, compiler: Compiler, limits: Limits) -> None:
        self._started = time.perf_counter()
        self._request = request
        self._prompt_version = compiler.resolve_version(request)
        self._plan = plan = compiler.compile(request)
        # A salt of its own hides the cache from a request, yet its contexts share their prefix.
        self._cache_salt = None if request.cache_prompt else secrets.token_hex(16)
        self._contexts: dict[int, Context] = {}
        self._results: dict[int, Result | ErrorResponse] = {}
        self._num_rounds = 0
        self._cached_lengths: list[int] = []

        encoded = plan.prompt.encode_contexts(
            request.contexts, plan.max_prompt_tokens, request.truncate
        )
        for index, context in enumerate(encoded):
            if isinstance(context, Context):
                self._contexts[index] = context
            else:
                self._fail(index, context)
        self.num_tokens = len(plan.prompt.prefix) + sum(map(self._cost, self._contexts))
        """The most that the model will run."""
        self._check(limits)

    async def run(
        self, model_name: str, score: ShardScorer, shard_tokens: int, max_shards_in_flight: int
    ) -> DecisionResponse:
        submitted = time.perf_counter()
        shards = list(enumerate(self._split(shard_tokens)))
        await map_concurrently(lambda s: self._answer(*s, score), shards, max_shards_in_flight)
        finished = time.perf_counter()
        results = [self._results[index] for index in range(len(self._request.contexts))]
        return DecisionResponse(
            model=model_name,
            created=int(time.time()),
            prompt_version=self._prompt_version,
            results=results,
            usage=self._total_usage(),
            timings=Timings(
                prefill_ms=1000 * (finished - submitted),
                scoring_ms=1000 * (submitted - self._started),
                total_ms=1000 * (finished - self._started),
                rounds=self._num_rounds,
                per_decision_ms=1000 * (finished - self._started) / len(results),
            ),
        )

    def _cost(self, index: int) -> int:
        return len(self._contexts[index].tokens) + self._plan.max_rows

    def _check(self, limits: Limits) -> None:
        plan, request = self._plan, self._request
        if self.num_tokens > limits.max_scored_tokens:
            raise InvalidRequestError(
                f"the request would score {self.num_tokens:,} tokens; the limit is"
                f" {limits.max_scored_tokens:,} (max_scored_tokens). Send fewer contexts."
            )
        num_values = len(self._contexts) * plan.count_returned_values(request)
        if request.trace:
            lengths = (len(plan.prompt.prefix) + len(c.tokens) for c in self._contexts.values())
            num_values += len(plan.polls) * sum(lengths)
        if num_values > limits.max_returned_values:
            raise InvalidRequestError(
                f"the request would return {num_values:,} values; the limit is"
                f" {limits.max_returned_values:,} (max_returned_values). Send fewer"
                f" contexts, or {'drop trace' if request.trace else 'set top_probabilities'}."
            )

    def _split(self, shard_tokens: int) -> list[list[int]]:
        """Consecutive contexts of at most `shard_tokens` together, or one larger context alone."""
        shards: list[list[int]] = []
        room = 0
        for index in self._contexts:
            if not shards or self._cost(index) > room:
                shards.append([])
                room = shard_tokens
            shards[-1].append(index)
            room -= self._cost(index)
        return shards

    async def _answer(self, number: int, indices: list[int], score: ShardScorer) -> None:
        ballots = {i: Ballot(self._plan, self._contexts[i], self._request) for i in indices}
        while queries := {i: b.query for i, b in ballots.items() if b.query}:
            contexts = [self._contexts[index].tokens for index in queries]
            shard = Shard(self._plan.prompt.prefix, contexts, [*queries.values()], self._cache_salt)
            outcomes: Sequence[Scores | DecisionError]
            try:
                outcomes = await score(shard, number)
            except DecisionError as error:
                outcomes = [error] * len(queries)
            for position, index in enumerate(queries):
                if failure := self._record(index, ballots[index], outcomes[position]):
                    del ballots[index]
                    self._fail(index, failure)
        self._results |= {index: ballot.result() for index, ballot in ballots.items()}

    def _record(
        self, index: int, ballot: Ballot, outcome: Scores | DecisionError
    ) -> DecisionError | None:
        if isinstance(outcome, DecisionError):
            return outcome
        if not np.isfinite(outcome.logprobs).all():
            return DecisionError(f"contexts[{index}]: the model gave scores that are not finite")
        if ballot.num_rounds == 0:
            self._cached_lengths.append(outcome.num_cached_tokens)
        ballot.record(outcome)
        self._num_rounds = max(self._num_rounds, ballot.num_rounds)
        return None

    def _fail(self, index: int, error: DecisionError) -> None:
        if self._request.on_error == "request":
            raise error
        self._results[index] = error.to_response()

    def _total_usage(self) -> Usage:
        usages = [result.usage for result in self._results.values() if isinstance(result, Result)]
        num_shared = self._plan.prompt.num_shared_tokens if usages else 0
        context_tokens = sum(usage.context_tokens for usage in usages)
        num_truncated = sum(usage.truncated_tokens or 0 for usage in usages)
        return Usage(
            prompt_tokens=num_shared + context_tokens,
            cached_tokens=min(num_shared, min(self._cached_lengths, default=0)),
            context_tokens=context_tokens,
            scored_rows=sum(usage.scored_rows for usage in usages),
            truncated_tokens=num_truncated if self._request.truncate else None,
        )
