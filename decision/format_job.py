"""A job in the model's own format: a replica writes each context's prompts, which form a tree."""

import time
from collections.abc import Sequence

from decision.calibration.compatibility import check_setup
from decision.images import ImageError
from decision.job import Cost
from decision.prompt.formats import Questionnaire, Rendering, State
from decision.prompt.tokenize import TokenizedContext
from decision.prompt.typed_questions import VerbatimRequest
from decision.scoring.executor import Executor, JobProgress, Model, QueueSlot
from decision.scoring.plan import count_returned_values
from decision.scoring.sharding import check_finite, choose_cache_salt, split_contexts
from decision.scoring.states import Reading, count_state_values
from decision.scoring_job import ScoringJob
from tokentree.shard import Shard
from tokentree.tasks import map_concurrently
from tokentree.threads import run_in_thread
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import Role


class FormatJob(ScoringJob):
    def __init__(
        self, executor: Executor, model: Model, request: DecisionRequest, role: Role
    ) -> None:
        """`request` names the model's format."""
        started, model = time.perf_counter(), model.select(request.model)
        settled = {"model": model.adapter, "scoring": request.scoring or "forks"}
        request = request.model_copy(update=settled)
        reading = Reading.of(request, model.state_shape) if role == "target" else Reading()
        assert model.format
        plan = model.compiler.compile_format(request, model.format, reading)
        check_setup(request, plan.fields)
        super().__init__(request, plan.fields, role, model)
        self._executor, self._plan, self._started = executor, plan, started
        self.max_context_tokens, self.num_rows = plan.max_state_tokens, plan.count_tokens(0)
        self._cache_salt = choose_cache_salt(request)
        self._contexts: dict[int, TokenizedContext] = {}

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        request, plan = self.request, self._plan
        self._contexts = await self._tokenize(request, plan.ruler, plan.max_state_tokens)
        num_tokens = sum(map(self._cost, self._contexts))
        limits.check_scored_tokens(num_tokens)
        per_context = count_returned_values(plan.fields, request)
        per_context += count_state_values(request, len(plan.taps), self.model.state_shape)
        num_traced = num_tokens if request.trace else 0
        limits.check_returned_values(len(self._contexts) * per_context + num_traced, request.trace)
        self._prepared = time.perf_counter()
        if slot:
            slot.resize(num_tokens)

    async def score(self, slot: QueueSlot | None = None) -> None:
        model, contexts = self.model, {index: self._contexts[index] for index in self._unanswered}
        num_tokens = sum(map(self._cost, contexts))
        progress = JobProgress(model, num_tokens, num_tokens, slot)
        shards = list(split_contexts(contexts, self._cost, model.shard_tokens))

        async def score_shard(number: int) -> None:
            indices = shards[number]
            try:
                if renderings := await self._render(indices, number, progress):
                    await self._score(renderings, number, progress)
            except DecisionError as error:
                if isinstance(error, ImageError):
                    error = InvalidRequestError(f"contexts[{indices[0]}] {error.message}")
                for index in (index for index in indices if index not in self._results):
                    self._fail(index, error)
            progress.advance(sum(map(self._cost, indices)))

        await map_concurrently(score_shard, range(len(shards)), model.max_shards_in_flight)

    async def _render(
        self, indices: Sequence[int], number: int, progress: JobProgress
    ) -> dict[int, Rendering]:
        plan, renderings = self._plan, {}
        states = [self._make_state(self._contexts[index]) for index in indices]
        questionnaire = Questionnaire(plan.questions, states, plan.instructions)
        outcomes = await self._executor.render(questionnaire, number, progress)
        for index, outcome in zip(indices, outcomes, strict=True):
            if isinstance(outcome, Rendering):
                renderings[index] = outcome
            else:
                self._fail(index, InvalidRequestError(f"contexts[{index}]: {outcome.message}"))
        return renderings

    async def _score(
        self, renderings: dict[int, Rendering], number: int, progress: JobProgress
    ) -> None:
        plan, contexts = self._plan, [self._contexts[index] for index in renderings]
        shard = Shard(
            prefix=[],
            contexts=[rendering.context for rendering in renderings.values()],
            queries=await run_in_thread(list, map(plan.make_query, renderings.values())),
            cache_salt=self._cache_salt,
            adapter=self.model.adapter,
            images={n: context.images for n, context in enumerate(contexts) if context.images},
        )
        all_scores = await self._executor.score(shard, number, progress)
        for index, context, scores in zip(renderings, contexts, all_scores, strict=True):
            if error := check_finite(index, scores):
                self._fail(index, error)
            else:
                read = plan.read(self.request, renderings[index], scores, context.num_truncated)
                self._answer(index, read)

    def _make_state(self, context: TokenizedContext) -> State:
        if context.images:
            return State(context.text.strip(), len(context.images.files))
        request = self.request
        return State(request.state if isinstance(request, VerbatimRequest) else context.text)

    def _cost(self, index: int) -> int:
        context = self._contexts[index]
        num_image_tokens = context.num_tokens - len(context.tokens)
        return self._plan.count_tokens(len(context.tokens)) + num_image_tokens

    def measure_cost(self) -> Cost:
        return Cost(rounds=1 if self._contexts else 0)
