"""A job whose scores come from an executor, which reads them off the schema's tree."""

import time
from collections import defaultdict
from collections.abc import Mapping

from decision.calibration.compatibility import check_setup
from decision.job import Cost, Job
from decision.prompt.slices import tokenize_contexts
from decision.scoring.compiler import settle
from decision.scoring.executor import Executor, JobProgress, Model, QueueSlot
from decision.scoring.scores import ContextScores, average
from decision.scoring.sharding import TokenizedBatch, choose_cache_salt
from decision.scoring.states import Reading, count_state_values
from tokentree.tasks import map_concurrently
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import Role


class TreeJob(Job):
    def __init__(
        self, executor: Executor, model: Model, request: DecisionRequest, role: Role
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
        super().__init__(own, plan.fields, role, model.name, model.weights, model.id)
        self._executor, self._model, self._plan, self._started = executor, model, plan, started
        self._batches: list[TokenizedBatch] = []
        """One for each order of the options."""
        self._scores: dict[int, list[ContextScores]] = defaultdict(list)

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """Tokenises the contexts."""
        request, plan = self.request, self._plan
        cache_salt = choose_cache_salt(request)
        for order in range(request.permutations if plan.has_scores else 1):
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
        self._prepared = time.perf_counter()
        if slot:
            slot.resize(self._count_tokens())

    async def score(self, slot: QueueSlot | None = None) -> None:
        model, executor = self._model, self._executor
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
            self._record(await batch.score(part, number, executor, progress))

        await map_concurrently(score_shard, range(len(shards)), model.max_shards_in_flight)

    def _count_tokens(self) -> int:
        """The most that the model has yet to run."""
        return sum(batch.count_tokens(self._unanswered) for batch in self._batches)

    def _measure_cost(self) -> Cost:
        return Cost(
            prefix_tokens=sum(batch.plan.prompt.num_shared_tokens for batch in self._batches),
            cached_tokens=sum(batch.num_cached_tokens for batch in self._batches),
            rounds=max(batch.num_rounds for batch in self._batches),
        )

    def _check(self, batch: TokenizedBatch, limits: Limits) -> None:
        """Every order costs about the same, so the first can refuse for all."""
        plan, request = batch.plan, self.request
        limits.check_scored_tokens(request.permutations * batch.count_tokens(batch.contexts))
        num_state_values = count_state_values(request, len(plan.taps), self._model.state_shape)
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
                self._answer(index, average(self._scores.pop(index)))
