"""From a context's scores to a result: corrected, with its guarantees, and cut to size."""

import heapq
from collections.abc import Sequence

from decision.answers.fields import answer_fields, assemble
from decision.calibration.compatibility import check_weights
from decision.calibration.correction import Corrector
from decision.calibration.guarantee import Guarantee
from decision.request import DecisionRequest
from decision.response import FieldAnswer, Result, Role
from decision.schema.field import Field
from decision.scoring.model import Model
from decision.scoring.scores import ContextScores


class Reporter:
    def __init__(
        self,
        request: DecisionRequest,
        fields: Sequence[Field],
        model: Model,
        role: Role,
        *,
        is_cascaded: bool,
    ) -> None:
        """With `is_cascaded`, both models are answering, and the guarantees are those of both."""
        self._fields, self._top = fields, request.top_probabilities
        self._model_name = model.name if request.is_cascade else None
        self._role = role if request.is_cascade else None
        self._corrector, self._guarantee = Corrector({}), None
        if (profile := request.calibration) is None:
            return
        if stage := profile.cascade if role == "draft" else profile.target:
            check_weights(stage, model.weights, role)
            self._corrector = Corrector(stage.corrections)
        if request.has_guarantee:
            tested = profile.cascade if is_cascaded and profile.cascade else profile.target
            self._guarantee = Guarantee(request, fields, tested.holdout)

    @property
    def warnings(self) -> list[str]:
        return self._guarantee.warnings if self._guarantee else []

    def report(self, scores: ContextScores) -> Result:
        by_variable = self._corrector.correct(scores.by_variable)
        answers = answer_fields(self._fields, by_variable, scores.greedy_answers)
        if self._guarantee:
            answers = self._guarantee.annotate(answers)
        return Result(
            decision=assemble(self._fields, answers),
            fields={name: self._cut(answer) for name, answer in answers.items()},
            usage=scores.usage,
            reasoning=scores.reasoning,
            trace=scores.trace,
            model=self._model_name,
            answered_by=self._role,
        )

    def _cut(self, answer: FieldAnswer) -> FieldAnswer:
        if self._top is None or answer.probabilities is None:
            return answer
        likeliest = heapq.nlargest(self._top, answer.probabilities.items(), key=lambda p: p[1])
        return answer.model_copy(update={"probabilities": dict(likeliest)})
