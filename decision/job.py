import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeAlias

from decision.answers.reporter import Reporter
from decision.calibration.compatibility import check_setup
from decision.errors import DecisionError, ErrorResponse, InvalidRequestError
from decision.limits import Limits
from decision.request import DecisionRequest
from decision.response import DecisionResponse, Result, Role, Timings, Usage
from decision.scoring.model import Model
from decision.scoring.scores import ContextScores, average
from decision.scoring.sharding import TokenizedBatch
from tokentree import Scores, Shard
from tokentree.tasks import map_concurrently

ShardScorer: TypeAlias = Callable[[Shard, int], Awaitable[list[Scores]]]
"""Takes a shard and its number within the job. May raise `DecisionError`."""


class Job:
    """One request, tokenised and within every limit. Making one takes CPU time, and no model."""

    def __init__(
        self, request: DecisionRequest, model: Model, limits: Limits, role: Role = "target"
    ) -> None:
        self._started = time.perf_counter()
        self.request, self.limits, self._model = request, limits, model
        self._weights, self._warnings = {role: model.weights}, list[str]()
        self._results: dict[int, Result | ErrorResponse] = {}
        self._scores: dict[int, list[ContextScores]] = defaultdict(list)

        plan = model.compiler.compile(request)
        check_setup(request, plan.fields)
        self._make_reporter = partial(Reporter, request, plan.fields, model, role)
        self._reporter = self._make_reporter(is_cascaded=request.is_cascade)
        # A salt of its own hides the cache from a request, yet its contexts share their prefix.
        cache_salt = None if request.cache_prompt else secrets.token_hex(16)
        self._batches: list[TokenizedBatch] = []
        for order in range(request.permutations):
            plan = model.compiler.compile(request, order) if order else plan
            self._batches.append(batch := TokenizedBatch(plan, request, cache_salt))
            for index, error in batch.refusals.items():
                self._fail(index, error)
            self._check(batch)
        self._prepared = time.perf_counter()

    @property
    def num_tokens(self) -> int:
        """The most that the model has yet to run."""
        return sum(batch.count_tokens(self._unanswered) for batch in self._batches)

    @property
    def _unanswered(self) -> list[int]:
        return [index for index in range(len(self.request.contexts)) if index not in self._results]

    def adopt(self, results: Mapping[int, Result], draft: DecisionResponse) -> None:
        """Takes these of the draft model's results for its own."""
        self._results |= results
        self._weights |= draft.weights

    def do_without_draft(self, cause: str) -> None:
        self._reporter = self._make_reporter(is_cascaded=False)
        self._warnings.append(f"cascade: the target answered every context. The drafter: {cause}")

    async def run(
        self, score: ShardScorer, shard_tokens: int, max_shards_in_flight: int
    ) -> DecisionResponse:
        indices, unanswered = range(len(self.request.contexts)), self._unanswered
        shards = [(c, part) for c in self._batches for part in c.split(unanswered, shard_tokens)]

        async def answer(number: int) -> None:
            batch, part = shards[number]
            self._record(await batch.read(part, lambda shard: score(shard, number)))

        await map_concurrently(answer, range(len(shards)), max_shards_in_flight)
        finished = time.perf_counter()
        return DecisionResponse(
            model=self._model.name,
            created=int(time.time()),
            prompt_version=self._model.compiler.resolve_version(self.request),
            results=[self._results[index] for index in indices],
            usage=self._total_usage(),
            timings=Timings(
                prefill_ms=1000 * (finished - self._prepared),
                scoring_ms=1000 * (self._prepared - self._started),
                total_ms=1000 * (finished - self._started),
                rounds=max(batch.num_rounds for batch in self._batches),
                per_decision_ms=1000 * (finished - self._started) / len(indices),
            ),
            weights=self._weights,
            warnings=self._warnings + self._reporter.warnings,
        )

    def _check(self, batch: TokenizedBatch) -> None:
        """Every order costs about the same, so the first can refuse for all."""
        plan, request, limits = batch.plan, self.request, self.limits
        num_tokens = request.permutations * batch.count_tokens(batch.contexts)
        if num_tokens > limits.max_scored_tokens:
            raise InvalidRequestError(
                f"the request would score {num_tokens:,} tokens; the limit is"
                f" {limits.max_scored_tokens:,} (max_scored_tokens). Send fewer contexts."
            )
        num_values = len(batch.contexts) * plan.count_returned_values(request)
        if request.trace:
            lengths = (len(plan.prompt.prefix) + len(c.tokens) for c in batch.contexts.values())
            num_values += len(plan.variables) * sum(lengths)
        if num_values > limits.max_returned_values:
            raise InvalidRequestError(
                f"the request would return {num_values:,} values; the limit is"
                f" {limits.max_returned_values:,} (max_returned_values). Send fewer"
                f" contexts, or {'drop trace' if request.trace else 'set top_probabilities'}."
            )

    def _record(self, outcomes: Mapping[int, ContextScores | DecisionError]) -> None:
        for index, outcome in outcomes.items():
            if isinstance(outcome, DecisionError):
                self._fail(index, outcome)
                continue
            self._scores[index].append(outcome)
            if len(self._scores[index]) == len(self._batches):
                self._results[index] = self._reporter.report(average(self._scores.pop(index)))

    def _fail(self, index: int, error: DecisionError) -> None:
        if self.request.on_error == "request":
            raise error
        self._results[index] = error.to_response()

    def _total_usage(self) -> Usage:
        usages = [result.usage for result in self._results.values() if isinstance(result, Result)]
        batches = self._batches if usages else []
        context_tokens = sum(usage.context_tokens for usage in usages)
        num_truncated = sum(usage.truncated_tokens or 0 for usage in usages)
        return Usage(
            prompt_tokens=context_tokens + sum(c.plan.prompt.num_shared_tokens for c in batches),
            cached_tokens=sum(batch.num_cached_tokens for batch in batches),
            context_tokens=context_tokens,
            scored_rows=sum(usage.scored_rows for usage in usages),
            truncated_tokens=num_truncated if self.request.truncate else None,
        )
