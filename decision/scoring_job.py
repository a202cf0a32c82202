"""A job that a language model scores. Another job can have it score a part of its work."""

from collections.abc import Mapping, Sequence

from decision.job import Job
from decision.prompt.slices import tokenize_contexts
from decision.prompt.tokenize import Prompt, TokenizedContext
from decision.schema.field import Field
from decision.scoring.executor import Model
from decision.scoring.scores import ContextScores, EvidenceByField
from treeserve_client.wire.errors import DecisionError, ErrorResponse, InvalidRequestError
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import FieldAnswer, Role


class ScoringJob(Job):
    max_context_tokens: int
    """That fit beside the schema."""
    num_rows: int
    """About what each context costs beside its own tokens."""

    def __init__(
        self, request: DecisionRequest, fields: Sequence[Field], role: Role, model: Model
    ) -> None:
        super().__init__(request, fields, role, model.name, model.weights, model.id)
        self.model = model
        self._kept: dict[int, ContextScores] | None = None

    async def score_only(self) -> list[ContextScores | DecisionError]:
        """In place of `score` and `respond`, for a request whose contexts fail alone."""
        self._kept = {}
        await self.score()
        return [self._kept.get(n) or self._find_error(n) for n in range(len(self.request.contexts))]

    async def find_evidence(
        self, answers: Mapping[int, Mapping[str, FieldAnswer]]
    ) -> dict[int, EvidenceByField | DecisionError]:
        """For each of these contexts' answers that has none."""
        raise InvalidRequestError("evidence: this model cannot give any")

    async def _tokenize(
        self, request: DecisionRequest, prompt: Prompt, max_tokens: int
    ) -> dict[int, TokenizedContext]:
        """The contexts that have no result yet. One that cannot be read fails."""
        contexts = {}
        async for index, own in tokenize_contexts(request, prompt, max_tokens):
            if index in self._results:
                continue
            if isinstance(own, DecisionError):
                self._fail(index, own)
            else:
                contexts[index] = own
        return contexts

    def _answer(self, index: int, scores: ContextScores) -> None:
        if self._kept is None:
            super()._answer(index, scores)
        else:
            self._kept[index] = scores

    def _find_error(self, index: int) -> DecisionError:
        failure = self._results[index]
        assert isinstance(failure, ErrorResponse)
        return DecisionError.of(failure.error.code, failure.error.message)
