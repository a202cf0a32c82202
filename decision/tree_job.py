"""A job whose scores come from an executor, which reads them off the schema's tree."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from decision.calibration.compatibility import check_setup
from decision.embedding import Embedder
from decision.job import Cost
from decision.scoring.compiler import settle
from decision.scoring.executor import Executor, JobProgress, Model, QueueSlot
from decision.scoring.pointing.searches import RowInput
from decision.scoring.scores import ContextScores, EvidenceByField, average
from decision.scoring.sharding import TokenizedBatch, choose_cache_salt
from decision.scoring.states import Reading, count_state_values
from decision.scoring_job import ScoringJob
from tokentree.tasks import map_concurrently
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import FieldAnswer, Result, Role


class TreeJob(ScoringJob):
    def __init__(
        self,
        executor: Executor,
        model: Model,
        request: DecisionRequest,
        role: Role,
        embedder: Embedder | None = None,
    ) -> None:
        """Compiles the schema, and checks the profile against it."""
        started, model = time.perf_counter(), model.select(request.model)
        request = request.model_copy(update={"model": model.adapter})
        # A cascade's first stage is there to be quick, so it does not reason.
        own = request.model_copy(update={"reasoning_tokens": 0}) if role == "draft" else request
        own = settle(own)
        reading = Reading.of(own, model.state_shape) if role == "target" else Reading()
        plan = model.compiler.compile(own, 0, reading)
        check_setup(request, plan.fields)
        # Every order of the options, and both models, are to have the same kind of prompt.
        own = own.model_copy(update={"demonstrations": plan.has_demonstrations})
        super().__init__(own, plan.fields, role, model)
        self._executor, self._embedder = executor, embedder
        self._plan, self._started = plan, started
        self.max_context_tokens = plan.max_prompt_tokens - plan.prompt.min_tokens
        self.num_rows = plan.max_rows
        self._batches: list[TokenizedBatch] = []
        """One for each order of the options."""
        self._scores: dict[int, list[ContextScores]] = defaultdict(list)

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """Tokenises the contexts."""
        request, plan = self.request, self._plan
        cache_salt, rows = choose_cache_salt(request), await self._read_rows()
        if rows:
            shown = [rows[n].shown if n in rows else "" for n in range(len(request.contexts))]
            request = request.model_copy(update={"contexts": shown})
        for order in range(request.permutations if plan.has_scores else 1):
            if order:
                plan = await run_in_thread(self.model.compiler.compile, request, order)
            contexts = await self._tokenize(request, plan.prompt, plan.max_prompt_tokens)
            batch = TokenizedBatch(plan, request, contexts, cache_salt, {} if order else rows)
            self._batches.append(batch)
            self._check(batch, limits)
        await self._embed(rows)
        self._prepared = time.perf_counter()
        if slot:
            slot.resize(self._count_tokens())

    async def score(self, slot: QueueSlot | None = None) -> None:
        model, executor = self.model, self._executor
        own_tokens = sum(batch.count_context_tokens(self._unanswered) for batch in self._batches)
        progress = JobProgress(model, self._count_tokens(), own_tokens, slot)
        try:
            for batch in self._batches if self._unanswered else []:
                await batch.measure_lean(executor, progress)
        except DecisionError as error:
            self._record(dict.fromkeys(self._unanswered, error))
        indices = self._unanswered
        shards = [(b, part) for b in self._batches for part in b.split(indices, model.shard_tokens)]

        async def score_shard(number: int) -> None:
            batch, part = shards[number]
            self._record(outcomes := await batch.score(part, number, executor, progress))
            if self.request.evidence:  # now, while the cache holds these contexts
                await self._support(outcomes, number, progress)

        await map_concurrently(score_shard, range(len(shards)), model.max_shards_in_flight)

    async def find_evidence(
        self, answers: Mapping[int, Mapping[str, FieldAnswer]]
    ) -> dict[int, EvidenceByField | DecisionError]:
        batch, num_tokens = self._batches[0], self._count_tokens()
        progress = JobProgress(self.model, num_tokens, num_tokens)
        shards = list(batch.split(answers, self.model.shard_tokens))
        found: dict[int, EvidenceByField | DecisionError] = {}

        async def search(number: int) -> None:
            own = {index: answers[index] for index in shards[number]}
            found.update(await batch.find_evidence(own, number, self._executor, progress))

        await map_concurrently(search, range(len(shards)), self.model.max_shards_in_flight)
        return found

    async def _support(self, indices: Iterable[int], number: int, progress: JobProgress) -> None:
        """Adds evidence to those that have their answers."""
        results = ((index, self._results.get(index)) for index in indices)
        answers = {index: own.fields for index, own in results if isinstance(own, Result)}
        found = await self._batches[0].find_evidence(answers, number, self._executor, progress)
        for index, own in found.items():
            if isinstance(own, DecisionError):
                self._fail(index, own)
            else:
                self._add_evidence(index, own)

    async def _read_rows(self) -> dict[int, RowInput]:
        """Only if the plan asks each context questions of its own."""
        if not (pointers := self._plan.pointers):
            return {}

        def read_all() -> dict[int, RowInput]:
            rows = {}
            for index in with_checkpoints(self._unanswered):
                try:
                    rows[index] = pointers.read(
                        self.request.contexts[index], self.max_context_tokens
                    )
                except ContextError as error:
                    self._fail(index, InvalidRequestError(f"contexts[{index}] {error}"))
            return rows

        return await run_in_thread(read_all)

    async def _embed(self, rows: dict[int, RowInput]) -> None:
        """For shortlists. Even with no contexts, as that shows whether there is an embedder."""
        if (pointers := self._plan.pointers) and pointers.index.num_values:
            contexts = self._batches[0].contexts
            texts = [context.text or " " for context in contexts.values()]
            vectors = await pointers.index.embed(self._embedder, texts)
            rows |= {
                n: rows[n]._replace(vector=own) for n, own in zip(contexts, vectors, strict=False)
            }

    def _count_tokens(self) -> int:
        """The most that the model has yet to run."""
        return sum(batch.count_tokens(self._unanswered) for batch in self._batches)

    def measure_cost(self) -> Cost:
        return Cost(
            prefix_tokens=sum(batch.plan.prompt.num_shared_tokens for batch in self._batches),
            cached_tokens=sum(batch.num_cached_tokens for batch in self._batches),
            rounds=max(batch.num_rounds for batch in self._batches),
        )

    def _check(self, batch: TokenizedBatch, limits: Limits) -> None:
        """Every order costs about the same, so the first can refuse for all."""
        plan, request = batch.plan, self.request
        limits.check_scored_tokens(request.permutations * batch.count_tokens(batch.contexts))
        num_state_values = count_state_values(request, len(plan.taps), self.model.state_shape)
        num_values = len(batch.contexts) * (plan.count_returned_values(request) + num_state_values)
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
                # Only the first order asks the context's own questions.
                by_order = sorted(self._scores.pop(index), key=lambda own: not own.known_answers)
                self._answer(index, average(by_order))
