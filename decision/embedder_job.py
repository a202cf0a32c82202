import math
import time
from collections.abc import Sequence
from typing import Self

from decision.answers.fields import is_sure
from decision.calibration.compatibility import check_setup
from decision.calibration.correction import make_even_scores
from decision.embedding import Embedder, Embeddings, cut_for_embedder, explain_need
from decision.reporter import Reporter
from decision.schema.field import Field
from decision.schema.parse import read_fields
from decision.scoring.plan import count_returned_values
from decision.scoring.scores import ContextScores
from tokentree.threads import run_in_thread, with_checkpoints
from treeserve_client.wire.contexts import ContextError, read_context
from treeserve_client.wire.errors import (
    DecisionError,
    ErrorResponse,
    InvalidRequestError,
    NoEmbedderError,
)
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse, Result, ResultUsage, Timings, Usage


class EmbedderJob:
    """One request on the embedder. Its stages are `compile`, `embed`, `answer` and `respond`.

    None of them needs the target, which may stay asleep.
    """

    embeddings: Embeddings
    _texts: list[str]

    def __init__(self, request: DecisionRequest, fields: Sequence[Field], started: float) -> None:
        self._request, self._fields = request, fields
        self.started, self._compiled = started, time.perf_counter()
        self._warnings: list[str] = []
        self._num_cut_characters: dict[int, int] = {}
        self.results: dict[int, Result | ErrorResponse] = {}

    @classmethod
    def compile(cls, request: DecisionRequest, limits: Limits) -> Self:
        """Checks the request against its profile and the limits. Blocks, so use a thread."""
        started, fields = time.perf_counter(), read_fields(request)
        check_setup(request, fields)
        limits.check_returned_values(len(request.contexts) * count_returned_values(fields, request))
        job = cls(request.inherit_from_profile(), fields, started)
        job._texts = [job._read(index) for index in with_checkpoints(range(len(request.contexts)))]
        return job

    def _read(self, index: int) -> str:
        """A context that has no text for the embedder fails."""
        try:
            text, *others = read_context(self._request.contexts[index])
            if others or not isinstance(text, str):
                raise ContextError("has an image, which the profile's embedder cannot read")
            kept = cut_for_embedder(text, self._request.truncate)
        except ContextError as problem:
            error = InvalidRequestError(f"contexts[{index}] {problem}")
            if self._request.on_error == "request":
                raise error from None
            self.results[index] = error.to_response()
            return ""
        self._num_cut_characters[index] = len(text) - len(kept)
        return kept

    async def embed(self, embedder: Embedder | None) -> DecisionError | None:
        """Gives the embedder's fault, if the target can answer without it. Raises it otherwise."""
        profile, fit = self._request.calibration, self._request.fit
        assert profile
        assert profile.embedder
        assert fit
        try:
            if embedder is None:
                raise NoEmbedderError
            # Even for no contexts, as only its reply says which embedder it is.
            self.embeddings = await embedder.embed(self._texts or [""], profile.embedder.prompt)
        except DecisionError as error:
            if not fit.target.uses_embedder:
                return error
            raise explain_need(profile, error) from None
        self.embeddings.check_space(profile.embedder)
        return None

    async def answer(self) -> None:
        """Gives a result to each context that the embedder is sure of."""
        await run_in_thread(self._answer)

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self._request.contexts)

    def respond(self) -> DecisionResponse:
        """Once it is complete."""
        finished, request = time.perf_counter(), self._request
        assert request.prompt_version
        assert request.scoring
        usages = [result.usage for result in self.results.values() if isinstance(result, Result)]
        num_tokens = sum(usage.context_tokens for usage in usages)
        num_truncated = sum(usage.truncated_tokens or 0 for usage in usages)
        return DecisionResponse(
            model=self.embeddings.weights.model,
            created=int(time.time()),
            prompt_version=request.prompt_version,
            scoring=request.scoring,
            demonstrations=bool(request.demonstrations),
            results=[self.results[index] for index in range(len(request.contexts))],
            usage=Usage(
                prompt_tokens=num_tokens,
                cached_tokens=0,
                context_tokens=num_tokens,
                scored_rows=0,
                truncated_tokens=num_truncated if request.truncate else None,
            ),
            timings=Timings.of(self.started, self._compiled, finished, 0, len(self.results)),
            weights={"embedder": self.embeddings.weights},
            warnings=self._warnings,
        )

    def _answer(self) -> None:
        request, fields, weights = self._request, self._fields, self.embeddings.weights
        reporter = Reporter(
            request, fields, "embedder", weights, weights.model, is_cascaded=request.is_cascade
        )
        self._warnings, even = reporter.warnings, make_even_scores(fields)
        indices = [index for index in range(len(request.contexts)) if index not in self.results]
        for index in with_checkpoints(indices):
            scores = ContextScores(even, {}, self._measure_usage(index), None)
            result = reporter.report(scores, self.embeddings.vectors[index])
            if is_sure(result.fields, request.cascade_threshold):
                self.results[index] = result

    def _measure_usage(self, index: int) -> ResultUsage:
        """What was cut is taken to have as many tokens to a character as what was read."""
        num_tokens = self.embeddings.num_tokens[index]
        num_cut = math.ceil(num_tokens * self._num_cut_characters[index] / len(self._texts[index]))
        return ResultUsage(
            context_tokens=num_tokens,
            scored_rows=0,
            truncated_tokens=num_cut if self._request.truncate else None,
        )
