import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Self

from decision.answers.fields import is_sure
from decision.answers.reporter import Reporter
from decision.calibration.compatibility import check_setup
from decision.calibration.correction import make_even_scores
from decision.embedding import Embedder, Embeddings, NoEmbedderError, explain_need
from decision.schema.field import Field
from decision.schema.parse import read_fields
from decision.scoring.plan import count_returned_values
from decision.scoring.scores import ContextScores
from treewire.contexts import ContextError, HasImageError, write_text
from treewire.errors import DecisionError, ErrorResponse, InvalidRequestError
from treewire.limits import Limits
from treewire.request import DecisionRequest
from treewire.response import DecisionResponse, Result, ResultUsage, Timings, Usage

# Answered between two chances to cancel.
_SLICE_SIZE = 64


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
        self.results: dict[int, Result | ErrorResponse] = {}

    @classmethod
    def compile(cls, request: DecisionRequest, limits: Limits) -> Self:
        """Checks the request against its profile and the limits. Blocks, so use a thread."""
        started, fields = time.perf_counter(), read_fields(request)
        check_setup(request, fields)
        limits.check_returned_values(len(request.contexts) * count_returned_values(fields, request))
        job = cls(request.inherit_from_profile(), fields, started)
        job._texts = [job._read(index) for index in range(len(request.contexts))]
        return job

    def _read(self, index: int) -> str:
        """A context that has no text for the embedder fails."""
        try:
            return write_text(self._request.contexts[index])
        except HasImageError:
            problem = "has an image, which the profile's embedder cannot read"
        except ContextError as fault:
            problem = str(fault)
        error = InvalidRequestError(f"contexts[{index}] {problem}")
        if self._request.on_error == "request":
            raise error
        self.results[index] = error.to_response()
        return ""

    async def embed(self, embedder: Embedder | None) -> DecisionError | None:
        """Gives the embedder's fault, if the target can answer without it. Raises it otherwise."""
        profile, fit = self._request.calibration, self._request.fit
        assert profile
        assert profile.embedder
        assert fit
        try:
            if embedder is None:
                raise NoEmbedderError
            self.embeddings = await embedder.embed(self._texts, profile.embedder.prompt)
        except DecisionError as error:
            if not fit.target.uses_embedder:
                return error
            raise explain_need(profile, error) from None
        self.embeddings.check_space(profile.embedder)
        return None

    async def answer(self) -> None:
        """Gives a result to each context that the embedder is sure of."""
        request, weights = self._request, self.embeddings.weights
        if request.first_role != "embedder":
            return
        reporter = await asyncio.to_thread(
            Reporter,
            *(request, self._fields, "embedder", weights, weights.model),
            is_cascaded=request.is_cascade,
        )
        self._warnings = reporter.warnings
        indices = [index for index in range(len(request.contexts)) if index not in self.results]
        for first in range(0, len(indices), _SLICE_SIZE):
            own = indices[first : first + _SLICE_SIZE]
            self.results |= await asyncio.to_thread(self._answer, reporter, own)

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self._request.contexts)

    def respond(self) -> DecisionResponse:
        """Once it is complete."""
        finished, request = time.perf_counter(), self._request
        assert request.prompt_version
        assert request.scoring
        num_tokens = sum(
            r.usage.context_tokens for r in self.results.values() if isinstance(r, Result)
        )
        return DecisionResponse(
            model=self.embeddings.weights.model,
            created=int(time.time()),
            prompt_version=request.prompt_version,
            scoring=request.scoring,
            demonstrations=bool(request.demonstrations),
            results=[self.results[index] for index in range(len(request.contexts))],
            usage=Usage(
                prompt_tokens=num_tokens, cached_tokens=0, context_tokens=num_tokens, scored_rows=0
            ),
            timings=Timings.of(self.started, self._compiled, finished, 0, len(self.results)),
            weights={"embedder": self.embeddings.weights},
            warnings=self._warnings,
        )

    def _answer(self, reporter: Reporter, indices: Sequence[int]) -> Mapping[int, Result]:
        even, results = make_even_scores(self._fields), {}
        for index in indices:
            usage = ResultUsage(context_tokens=self.embeddings.num_tokens[index], scored_rows=0)
            scores = ContextScores(even, {}, usage, None)
            result = reporter.report(scores, self.embeddings.vectors[index])
            if is_sure(result.fields, self._request.cascade_threshold):
                results[index] = result
        return results
