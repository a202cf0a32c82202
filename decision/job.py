import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from decision.answers.reporter import Reporter
from decision.calibration.compatibility import check_setup
from decision.embedding import Embeddings
from decision.prompt.slices import tokenize_contexts
from decision.scoring.compiler import settle
from decision.scoring.executor import Executor, JobProgress, QueueSlot
from decision.scoring.model import Model
from decision.scoring.plan import Plan
from decision.scoring.scores import ContextScores, average, count_reasoning_tokens
from decision.scoring.sharding import TokenizedBatch
from tokentree.tasks import map_concurrently
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import DecisionError, ErrorResponse
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result, Role, Timings, Usage


class Job:
    """One request on one model. Its stages are `compile`, `tokenize`, `score` and `respond`."""

    def __init__(
        self, request: DecisionRequest, model: Model, role: Role, plan: Plan, started: float
    ) -> None:
        self.request, self._model, self._role, self._plan = request, model, role, plan
        self._started = self._tokenized = started
        self._reporter = self._make_reporter(request.is_cascade)
        self._weights, self._warnings = {role: model.weights}, list[str]()
        self._fingerprints = {role: model.id} if model.id else {}
        self._embeddings: Embeddings | None = None
        self._batches: list[TokenizedBatch] = []
        """One for each order of the options."""
        self._scores: dict[int, list[ContextScores]] = defaultdict(list)
        self._results: dict[int, Result | ErrorResponse] = {}

    @classmethod
    def compile(cls, request: DecisionRequest, model: Model, role: Role = "target") -> Self:
        """Compiles the schema, and checks the profile against it. Blocks, so use a thread."""
        started, model = time.perf_counter(), model.select(request.model)
        request = request.model_copy(update={"model": model.adapter})
        # A cascade's first stage is there to be quick, so it does not reason.
        own = request.model_copy(update={"reasoning_tokens": 0}) if role == "draft" else request
        own = settle(own, model.compiler.default_version)
        plan = model.compiler.compile(own)
        check_setup(request, plan.fields)
        # Every order of the options, and both models, are to have the same kind of prompt.
        own = own.model_copy(update={"demonstrations": plan.has_demonstrations})
        return cls(own, model, role, plan, started)

    async def tokenize(self, limits: Limits) -> None:
        """Also refuses a request that is past a limit, before the model has done any work."""
        request, plan = self.request, self._plan
        # A salt of its own hides the cache from a request, yet its contexts share their prefix.
        cache_key = request.prompt_cache_key or None
        cache_salt = cache_key if request.cache_prompt else secrets.token_hex(16)
        for order in range(request.permutations):
            if order:
                plan = await run_in_thread(self._model.compiler.compile, request, order)
            contexts = {}
            async for index, own in tokenize_contexts(request, plan.prompt, plan.max_prompt_tokens):
                if index in self._results:
                    continue
                if isinstance(own, DecisionError):
                    self._fail(index, own)
                else:
                    contexts[index] = own
            self._batches.append(batch := TokenizedBatch(plan, request, contexts, cache_salt))
            self._check(batch, limits)
        self._tokenized = time.perf_counter()

    async def score(self, executor: Executor, slot: QueueSlot | None = None) -> None:
        """Gives a result to every context that has none yet."""
        model, progress = self._model, JobProgress(self._model, self.num_tokens, slot)
        try:
            for batch in self._batches if self._unanswered else []:
                await batch.measure_lean(executor, progress)
        except DecisionError as error:
            self._record(dict.fromkeys(self._unanswered, error))
        indices = self._unanswered
        shards = [(b, part) for b in self._batches for part in b.split(indices, model.shard_tokens)]

        async def score_shard(number: int) -> None:
            batch, part = shards[number]
            self._record(await batch.score(part, number, executor, progress))

        await map_concurrently(score_shard, range(len(shards)), model.max_shards_in_flight)

    def respond(self) -> DecisionResponse:
        finished, indices = time.perf_counter(), range(len(self.request.contexts))
        rounds = max(batch.num_rounds for batch in self._batches)
        assert self.request.prompt_version
        assert self.request.scoring
        return DecisionResponse(
            model=self._model.name,
            created=int(time.time()),
            prompt_version=self.request.prompt_version,
            scoring=self.request.scoring,
            demonstrations=self._plan.has_demonstrations,
            results=[self._results[index] for index in indices],
            usage=self._total_usage(),
            timings=Timings.of(self._started, self._tokenized, finished, rounds, len(indices)),
            weights=self._weights,
            fingerprints=self._fingerprints,
            warnings=self._warnings + self._reporter.warnings,
        )

    @property
    def num_tokens(self) -> int:
        """The most that the model has yet to run."""
        return sum(batch.count_tokens(self._unanswered) for batch in self._batches)

    @property
    def _unanswered(self) -> list[int]:
        return [index for index in range(len(self.request.contexts)) if index not in self._results]

    def adopt(self, results: Mapping[int, Result], draft: DecisionResponse) -> None:
        """Takes some of the draft model's results as its own."""
        self._results |= results
        self._weights |= draft.weights
        self._fingerprints |= draft.fingerprints

    def follow_embedder(
        self, embeddings: Embeddings, results: Mapping[int, Result | ErrorResponse], started: float
    ) -> None:
        """Keeps the embedder's results, and corrects the other contexts with their embeddings."""
        self._embeddings, self._started = embeddings, started
        self._results |= results
        self._weights["embedder"] = embeddings.weights

    async def do_without_first_stage(self, cause: str) -> None:
        """The guarantees become those of the target alone."""
        who = "drafter" if self.request.first_role == "draft" else "embedder"
        self._warnings.append(f"cascade: the target answered every context. The {who}: {cause}")
        self._reporter = await run_in_thread(self._make_reporter, False)

    def _make_reporter(self, is_cascaded: bool) -> Reporter:
        model, fields = self._model, self._plan.fields
        return Reporter(
            self.request, fields, self._role, model.weights, model.name, is_cascaded=is_cascaded
        )

    def _check(self, batch: TokenizedBatch, limits: Limits) -> None:
        """Every order costs about the same, so the first can refuse for all."""
        plan, request = batch.plan, self.request
        limits.check_scored_tokens(request.permutations * batch.count_tokens(batch.contexts))
        num_values = len(batch.contexts) * plan.count_returned_values(request)
        if request.trace:
            fixed = len(plan.prompt.prefix) + request.reasoning_tokens
            lengths = (fixed + len(context.tokens) for context in batch.contexts.values())
            num_values += len(plan.questions) * sum(lengths)
        limits.check_returned_values(num_values, request.trace)

    def _record(self, outcomes: Mapping[int, ContextScores | DecisionError]) -> None:
        for index, outcome in outcomes.items():
            if isinstance(outcome, DecisionError):
                self._fail(index, outcome)
                continue
            self._scores[index].append(outcome)
            if len(self._scores[index]) == len(self._batches):
                scores = average(self._scores.pop(index))
                embedding = self._embeddings.vectors[index] if self._embeddings else None
                self._results[index] = self._reporter.report(scores, embedding)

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
            reasoning_tokens=count_reasoning_tokens(usages),
        )
