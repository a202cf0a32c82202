from collections.abc import Callable

from decision.job import Job
from decision.scoring.executor import QueueSlot
from decision.scoring.scores import ContextScores
from decision.scoring.states import Reading
from treeserve.calibration.rows.dataset import shrink
from treeserve.calibration.scoring.scorer import RowScorer
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import ResultUsage, Role

_NO_USAGE = ResultUsage(context_tokens=0, scored_rows=0)


class CachedJob(Job):
    """A job whose raw scores come from the cache, or else from a backend."""

    def __init__(
        self,
        scorer: RowScorer,
        request: DecisionRequest,
        role: Role,
        advance: Callable[[int], object],
    ) -> None:
        settled = scorer.provenance.settled
        request = request.model_copy(update=settled)
        name = settled["model"] if role == "target" else scorer.weights.model
        super().__init__(request, scorer.fields, role, name, scorer.weights)
        self._scorer, self._advance = scorer, advance
        if role == "target":
            heads = Reading.of(request, scorer.state_shape).head_layers
            scorer.read_layers(sorted({layer for _, layer in heads}))

    async def prepare(self, limits: Limits, slot: QueueSlot | None = None) -> None:
        """The backend applies its own limits, to each batch."""

    async def score(self, slot: QueueSlot | None = None) -> None:
        contexts, fields, fit = self.request.contexts, self.fields, self.request.fit
        texts = {index: shrink(contexts[index]) for index in self._unanswered}
        outcomes = await self._scorer.score(
            texts, lambda indices: ((index, contexts[index]) for index in indices), self._advance
        )
        stage = fit and (fit.target if self._role == "target" else fit.cascade)
        for index, raw in outcomes.items():
            if isinstance(raw, DecisionError):
                self._fail(index, raw)
                continue
            # Uncorrected, a dependent field is chosen by scores that no response holds.
            chosen = raw.read_pointed() if stage and stage.corrections else raw.to_answers(fields)
            scores = ContextScores(raw.to_scores(fields), chosen, _NO_USAGE, None)
            self._answer(index, scores._replace(states=raw.to_states(fields)))
