"""Answers a study's rows with the pipeline that serves requests, on the cache's scores."""

import sys
from collections.abc import Callable, Collection, Iterator

from more_itertools import constrained_batches

from decision.job import Job
from decision.pipeline import run_stages
from treeserve.calibration.scoring.cached_job import CachedJob
from treeserve.calibration.scoring.embedding import BackendEmbedder
from treeserve.calibration.study import Study
from treeserve_client.cutting import to_error
from treeserve_client.progress import report_progress
from treeserve_client.wire.contexts import Context, measure
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.limits import MAX_BODY_BYTES, MAX_CONTEXTS, Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result, Role

# Enough for the batches that are in flight, and no more, as a chunk's images are all in memory.
_CHUNK_BYTES = 2 * MAX_BODY_BYTES
# No response is sent anywhere.
_LIMITS = Limits(max_returned_values=sys.maxsize)


class Answerer:
    model: str | None = None
    """The target's name, or the embedder's if that answered every row."""

    def __init__(self, study: Study) -> None:
        self._study, profile = study, study.task.calibration
        wanted = profile.embedder.weights if profile and profile.embedder else None
        self._embedder = BackendEmbedder(study.client.backend, wanted)

    async def answer(self, rows: Collection[int]) -> dict[int, Result]:
        """In order. A row that fails is left out."""
        study, results = self._study, {}
        with report_progress(study.settings.progress, len(rows), "Answering") as advance:
            pairs = self._read(rows, advance)
            chunks = constrained_batches(
                pairs, _CHUNK_BYTES, MAX_CONTEXTS, lambda own: measure(own[1]), strict=False
            )
            for chunk in map(dict, chunks):
                response = await self._decide([*chunk.values()], advance)
                for n, result in zip(chunk, response.results, strict=True):
                    if isinstance(result, Result):
                        results[n] = result
                    else:
                        study.leave_out(n, to_error(result).message)
        return dict(sorted(results.items()))

    def _read(
        self, rows: Collection[int], advance: Callable[[int], object]
    ) -> Iterator[tuple[int, Context]]:
        for n, context in self._study.dataset.read_contexts(sorted(rows)):
            if isinstance(context, DecisionError):
                self._study.leave_out(n, context.message)
                advance(1)
            else:
                yield n, context

    async def _decide(
        self, contexts: list[Context], advance: Callable[[int], object]
    ) -> DecisionResponse:
        study, num_left = self._study, len(contexts)

        def count(num_answered: int) -> None:
            nonlocal num_left
            num_left -= num_answered
            advance(num_answered)

        async def start(request: DecisionRequest, role: Role) -> Job:
            scorer = await study.find_scorer(role)
            return CachedJob(scorer, request, role, count if role == "target" else lambda _: None)

        request = study.task.with_contexts(contexts)
        response = await run_stages(request, start, start, _LIMITS, embedder=self._embedder)
        advance(num_left)  # those that a first stage answered
        if "target" in response.weights or not self.model:
            self.model = response.model
        for warning in response.warnings:
            if warning not in study.warnings:
                study.warn(warning)
        return response
