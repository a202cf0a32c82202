"""From a context's scores to a result: corrected, with its guarantees, and cut to size."""

import heapq
from collections.abc import Sequence

import numpy as np

from decision.answers.fields import answer_fields, assemble
from decision.calibration.compatibility import check_weights
from decision.calibration.correction import Corrector, pack, unpack
from decision.calibration.familiarity import is_unfamiliar
from decision.calibration.guarantee import Guarantee
from decision.schema.field import Field
from decision.scoring.scores import ContextScores
from decision.scoring.states import States
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer, Result, Role


class Reporter:
    def __init__(
        self,
        request: Task,
        fields: Sequence[Field],
        role: Role,
        weights: Weights,
        model_name: str,
        *,
        is_cascaded: bool,
    ) -> None:
        """With `is_cascaded`, both models are answering, and the guarantees are those of both."""
        self._fields, self._top = fields, request.top_probabilities
        is_named = request.first_role != "target"
        self._model_name = model_name if is_named else None
        self._role = role if is_named else None
        self._corrector, self._guarantee, self._mean = Corrector({}), None, np.empty(0)
        self._familiarity, self._returned_layers = None, request.hidden_states
        if not (request.calibration and (fit := request.fit)):
            return
        if role not in ("target", request.first_role):  # it only embeds, for the target
            return
        if space := request.calibration.embedder:
            self._mean = unpack(space.mean)
        is_first_stage = role != "target" and fit.target.uses_model
        if stage := fit.cascade if is_first_stage else fit.target:
            if role != "embedder":
                check_weights(stage.weights, weights, role)
            self._corrector = Corrector(stage.corrections)
            self._familiarity = stage.familiarity if request.max_error else None
        if request.has_guarantee:
            tested = fit.cascade if is_cascaded and fit.cascade else fit.target
            self._guarantee = Guarantee(request, fields, tested.holdout)

    @property
    def warnings(self) -> list[str]:
        return self._guarantee.warnings if self._guarantee else []

    def report(self, scores: ContextScores, embedding: np.ndarray | None = None) -> Result:
        by_variable = self._corrector.correct(scores.by_variable, embedding, scores.states)
        answers = answer_fields(self._fields, by_variable, scores.known_answers)
        similarity = None if embedding is None else float(embedding @ self._mean)
        unfamiliar = False
        if self._guarantee:
            masses = {name: answer.label_mass for name, answer in answers.items()}
            unfamiliar = is_unfamiliar(self._familiarity, masses, similarity)
            answers = self._guarantee.annotate(answers, unfamiliar)
        return Result(
            decision=assemble(self._fields, answers),
            fields={name: self._cut(answer) for name, answer in answers.items()},
            usage=scores.usage,
            reasoning=scores.reasoning,
            trace=scores.trace,
            model=self._model_name,
            answered_by=self._role,
            similarity=similarity,
            unfamiliar=unfamiliar or None,
            hidden_states=self._pack_states(scores.states or {}) or None,
        )

    def _pack_states(self, states: States) -> dict[str, dict[int, str]]:
        packed: dict[str, dict[int, str]] = {}
        for (variable_id, layer), state in states.items():
            if layer in self._returned_layers:
                packed.setdefault(variable_id, {})[layer] = pack(state)
        return packed

    def _cut(self, answer: FieldAnswer) -> FieldAnswer:
        if self._top is None or answer.probabilities is None:
            return answer
        likeliest = heapq.nlargest(self._top, answer.probabilities.items(), key=lambda p: p[1])
        return answer.model_copy(update={"probabilities": dict(likeliest)})
