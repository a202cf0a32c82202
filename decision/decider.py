import asyncio
import secrets
import time
from dataclasses import dataclass

import numpy as np

from decision.ballot import Ballot
from decision.compiler import Compiler
from decision.errors import DecisionError, ErrorResponse, InvalidRequestError
from decision.limits import Limits
from decision.plan import Plan
from decision.prompt import Context
from decision.request import DecisionRequest
from decision.response import DecisionResponse, Result, Timings, Usage
from tokentree import Scorer
from tokentree.tasks import map_concurrently

# Enough to keep an engine's queue full, while other requests still get their turn in it.
_MAX_CONTEXTS_IN_FLIGHT = 256


@dataclass(frozen=True)
class _Outcome:
    result: Result | ErrorResponse
    num_rounds: int = 0
    num_cached_tokens: int | None = None


@dataclass(frozen=True)
class Decider:
    """Answers decision requests with one model."""

    model_name: str
    scorer: Scorer
    compiler: Compiler
    limits: Limits

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        """Raises `DecisionError`. Every limit is checked before the model does any work."""
        started = time.perf_counter()
        plan, contexts = await asyncio.to_thread(self._prepare, request)
        # A salt of its own hides the cache from a request, yet its contexts share their prefix.
        cache_salt = None if request.cache_prompt else secrets.token_hex(16)

        async def answer(index: int) -> _Outcome:
            context = contexts[index]
            try:
                if isinstance(context, DecisionError):
                    raise context
                return await self._answer(index, Ballot(plan, context, request), cache_salt)
            except DecisionError as error:
                if request.on_error == "request":
                    raise
                return _Outcome(error.to_response())

        submitted = time.perf_counter()
        outcomes = await map_concurrently(answer, range(len(contexts)), _MAX_CONTEXTS_IN_FLIGHT)
        finished = time.perf_counter()
        return DecisionResponse(
            model=self.model_name,
            created=int(time.time()),
            prompt_version=self.compiler.resolve_version(request),
            results=[outcome.result for outcome in outcomes],
            usage=_total_usage(outcomes, plan, request),
            timings=Timings(
                prefill_ms=1000 * (finished - submitted),
                scoring_ms=1000 * (submitted - started),
                total_ms=1000 * (finished - started),
                rounds=max(outcome.num_rounds for outcome in outcomes),
                per_decision_ms=1000 * (finished - started) / len(outcomes),
            ),
        )

    def _prepare(
        self, request: DecisionRequest
    ) -> tuple[Plan, list[Context | InvalidRequestError]]:
        plan = self.compiler.compile(request)
        prompt = plan.prompt
        contexts = prompt.encode_contexts(
            request.contexts, plan.max_prompt_tokens, request.truncate
        )
        if request.on_error == "request":
            for context in contexts:
                if isinstance(context, InvalidRequestError):
                    raise context
        lengths = [len(context.tokens) for context in contexts if isinstance(context, Context)]

        num_scored = len(prompt.prefix) + sum(lengths) + len(lengths) * plan.max_rows
        if num_scored > self.limits.max_scored_tokens:
            raise InvalidRequestError(
                f"the request would score {num_scored:,} tokens; the limit is"
                f" {self.limits.max_scored_tokens:,} (max_scored_tokens). Send fewer contexts."
            )
        num_returned = len(lengths) * plan.count_returned_values(request)
        if request.trace:
            num_returned += len(plan.fields) * (len(lengths) * len(prompt.prefix) + sum(lengths))
        if num_returned > self.limits.max_returned_values:
            raise InvalidRequestError(
                f"the request would return {num_returned:,} values; the limit is"
                f" {self.limits.max_returned_values:,} (max_returned_values). Send fewer"
                f" contexts, or {'drop trace' if request.trace else 'set top_probabilities'}."
            )
        return plan, contexts

    async def _answer(self, index: int, ballot: Ballot, cache_salt: str | None) -> _Outcome:
        num_cached_tokens = None
        while ballot.query:
            scores = await self.scorer.score(ballot.tokens, ballot.query, cache_salt)
            if not np.isfinite(scores.logprobs).all():
                raise DecisionError(f"contexts[{index}]: the model gave scores that are not finite")
            if num_cached_tokens is None:
                num_cached_tokens = scores.num_cached_tokens
            ballot.record(scores)
        return _Outcome(ballot.result(), ballot.num_rounds, num_cached_tokens)


def _total_usage(outcomes: list[_Outcome], plan: Plan, request: DecisionRequest) -> Usage:
    usages = [outcome.result.usage for outcome in outcomes if isinstance(outcome.result, Result)]
    cached = [o.num_cached_tokens for o in outcomes if o.num_cached_tokens is not None]
    num_shared = plan.prompt.num_shared_tokens if usages else 0
    context_tokens = sum(usage.context_tokens for usage in usages)
    return Usage(
        prompt_tokens=num_shared + context_tokens,
        cached_tokens=min(num_shared, min(cached, default=0)),
        context_tokens=context_tokens,
        scored_rows=sum(usage.scored_rows for usage in usages),
        truncated_tokens=sum(u.truncated_tokens or 0 for u in usages) if request.truncate else None,
    )
