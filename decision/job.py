"""One request on one model: from its contexts' scores to a response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from decision.embedding import Embeddings
from decision.reporter import Reporter
from decision.schema.field import Field, SpanSpec
from decision.scoring.executor import QueueSlot
from decision.scoring.scores import ContextScores, EvidenceByField, count_reasoning_tokens
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import DecisionError, ErrorResponse, InvalidRequestError, quote
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result, Role, Timings, Usage

StartJob: TypeAlias = Callable[[DecisionRequest, Role], Awaitable["Job"]]
"""Stands for a language model. Raises `DecisionError` if that cannot take the request."""


class Cost(NamedTuple):
    """What a request cost beside its contexts' own tokens."""

    prefix_tokens: int = 0
    cached_tokens: int = 0
    rounds: int = 0


class Job(ABC):
    """Its stages are `prepare`, `score` and `respond`. A subclass supplies the scores."""

    def __init__(
        self,
        request: DecisionRequest,
        fields: Sequence[Field],
        role: Role,
        model_name: str,
        weights: Weights,
        fingerprint: str = "",
    ) -> None:
        """`request` leaves none of the prompt's options open. Blocks, so use a thread."""
        self.request, self.fields, self._role, self._model_name = request, fields, role, model_name
        self._weights, self._warnings = {role: weights}, list[str]()
        self._fingerprints = {role: fingerprint} if fingerprint else {}
        self._started = self._prepared = time.perf_counter()
        self._reporter = self._make_reporter(request.is_cascade)
        spans = [field for field in fields if isinstance(field.pointer, SpanSpec)]
        self._required_spans = [field for field in spans if not field.allows_null]
        self._embeddings: Embeddings | None = None
        self._results: dict[int, Result | ErrorResponse] = {}

    @abstractmethod
    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """Refuses a request that is past a limit, before any model has scored for it."""

    @abstractmethod
    async def score(self, slot: QueueSlot | None = None) -> None:
        """Calls `_answer` or `_fail` for each context that is `_unanswered`."""

    def respond(self) -> DecisionResponse:
        request, cost = self.request, self.measure_cost()
        assert request.prompt_version
        assert request.scoring
        return DecisionResponse(
            model=self._model_name,
            created=int(time.time()),
            prompt_version=request.prompt_version,
            scoring=request.scoring,
            demonstrations=bool(request.demonstrations),
            results=[self._results[index] for index in range(len(request.contexts))],
            usage=self._total_usage(cost),
            timings=self._measure_timings(cost.rounds),
            weights=self._weights,
            fingerprints=self._fingerprints,
            warnings=self._warnings + self._reporter.warnings,
        )

    def adopt(self, results: Mapping[int, Result], draft: DecisionResponse) -> None:
        """Takes some of the draft model's results as its own."""
        self._results |= results
        self._weights |= draft.weights
        self._fingerprints |= draft.fingerprints

    def follow_embedder(self, embedded: "Job") -> None:
        """Keeps the embedder's results, and corrects the other contexts with their embeddings."""
        self._embeddings, self._started = embedded._embeddings, embedded._started
        self._results |= embedded._results
        self._weights |= embedded._weights

    async def do_without_first_stage(self, cause: str) -> None:
        """The guarantees become those of the target alone."""
        who = "drafter" if self.request.first_role == "draft" else "embedder"
        self._warnings.append(f"cascade: the target answered every context. The {who}: {cause}")
        self._reporter = await run_in_thread(self._make_reporter, False)

    @property
    def _unanswered(self) -> list[int]:
        return [index for index in range(len(self.request.contexts)) if index not in self._results]

    def _answer(self, index: int, scores: ContextScores) -> None:
        for field in self._required_spans:
            if scores.known_answers[field.name].value is None:
                problem = f"has nothing that {quote(field.name)} could quote; make it nullable"
                self._fail(index, InvalidRequestError(f"contexts[{index}] {problem}"))
                return
        embedding = self._embeddings.vectors[index] if self._embeddings else None
        self._results[index] = self._reporter.report(scores, embedding)

    def _add_evidence(self, index: int, found: EvidenceByField) -> None:
        if isinstance(result := self._results[index], Result):
            for name, evidence in found.items():
                result.fields[name] = result.fields[name].model_copy(update={"evidence": evidence})

    def _fail(self, index: int, error: DecisionError) -> None:
        if self.request.on_error == "request":
            raise error
        self._results[index] = error.to_response()

    def measure_cost(self) -> Cost:
        return Cost()

    def _measure_timings(self, rounds: int) -> Timings:
        finished = time.perf_counter()
        total_ms = 1000 * (finished - self._started)
        return Timings(
            prefill_ms=1000 * (finished - self._prepared),
            scoring_ms=1000 * (self._prepared - self._started),
            total_ms=total_ms,
            rounds=rounds,
            per_decision_ms=total_ms / max(1, len(self.request.contexts)),
        )

    def _make_reporter(self, is_cascaded: bool) -> Reporter:
        role, name = self._role, self._model_name
        return Reporter(
            self.request, self.fields, role, self._weights[role], name, is_cascaded=is_cascaded
        )

    def _total_usage(self, cost: Cost) -> Usage:
        usages = [result.usage for result in self._results.values() if isinstance(result, Result)]
        context_tokens = sum(usage.context_tokens for usage in usages)
        num_truncated = sum(usage.truncated_tokens or 0 for usage in usages)
        return Usage(
            prompt_tokens=context_tokens + cost.prefix_tokens if usages else 0,
            cached_tokens=cost.cached_tokens if usages else 0,
            context_tokens=context_tokens,
            scored_rows=sum(usage.scored_rows for usage in usages),
            truncated_tokens=num_truncated if self.request.truncate else None,
            reasoning_tokens=count_reasoning_tokens(usages),
        )
