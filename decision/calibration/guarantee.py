"""What a request's `coverage` and `max_error` add to its answers."""

from collections.abc import Mapping, Sequence

from decision.answers.fields import weigh_decision
from decision.calibration.thresholds import (
    ANSWER_NONE,
    count_rows_for_coverage,
    count_rows_for_error,
    find_answer_floor,
    find_set_floor,
)
from decision.schema.field import Field
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import FieldOutcomes, Holdout, Outcomes
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer

_NO_OUTCOMES = FieldOutcomes(probabilities=[], are_right=[], truths=[])
_DECISION = "the whole decision"


class Guarantee:
    """Raises if the rows are too few for every field, and warns of each that falls short."""

    def __init__(self, request: Task, fields: Sequence[Field], holdout: Holdout) -> None:
        self._request, self._fields = request, fields
        self.warnings: list[str] = []
        outcomes = {_title(f): holdout.fields.get(f.name, _NO_OUTCOMES) for f in fields}
        self._set_floors: dict[str, float] = {}
        self._answer_floors: dict[str, float] = {}
        if coverage := request.coverage:
            needed = count_rows_for_coverage(coverage)
            self._count(f"coverage {coverage}", needed, outcomes, "its sets hold every value")
            self._set_floors = {t: find_set_floor(o.truths, coverage) for t, o in outcomes.items()}
        if request.max_error:
            is_whole = request.error_scope == "decision"
            self._limit_error(
                request.max_error, {_DECISION: holdout.decision} if is_whole else outcomes
            )

    def annotate(
        self, answers: Mapping[str, FieldAnswer], is_unfamiliar: bool = False
    ) -> dict[str, FieldAnswer]:
        """`answers` have all their probabilities."""
        whole = weigh_decision(answers)
        return {
            f.name: self._annotate(f, answers[f.name], whole, is_unfamiliar) for f in self._fields
        }

    def _annotate(
        self, field: Field, answer: FieldAnswer, whole: float, is_unfamiliar: bool
    ) -> FieldAnswer:
        added: dict[str, object] = {}
        if self._set_floors and not field.pointer:
            added["prediction_set"] = _choose_set(field, answer, self._set_floors[_title(field)])
        if is_unfamiliar:
            added["abstain"] = True
        elif _DECISION in self._answer_floors:
            added["abstain"] = whole <= self._answer_floors[_DECISION]
        elif self._answer_floors:
            added["abstain"] = answer.probability <= self._answer_floors[_title(field)]
        return answer.model_copy(update=added)

    def _limit_error(self, max_error: float, outcomes: Mapping[str, Outcomes]) -> None:
        outcomes = {title: _keep_familiar(own) for title, own in outcomes.items()}
        confidence = self._request.confidence
        promise = f"max_error {max_error} at confidence {confidence}"
        needed = count_rows_for_error(max_error, confidence)
        self._count(promise, needed, outcomes, "it always abstains")
        for title, own in outcomes.items():
            floor = find_answer_floor(
                own.probabilities, own.are_right, max_error, confidence, own.forecast
            )
            self._answer_floors[title] = floor
            if floor == ANSWER_NONE and len(own.are_right) >= needed:
                self.warnings.append(
                    f"{title}: its {len(own.are_right):,} held-out rows show no threshold that"
                    f" keeps {promise}, so it always abstains."
                    " Label more rows, or allow more error."
                )

    def _count(
        self, promise: str, needed: int, outcomes: Mapping[str, Outcomes], effect: str
    ) -> None:
        counts = {title: len(own.are_right) for title, own in outcomes.items()}
        need = f"{promise} needs {needed:,} held-out labelled rows"
        if (most := max(counts.values())) < needed:
            raise InvalidRequestError(f"{need}, and the calibration profile has {most:,}")
        self.warnings += [
            f"{title}: {need}, and it has {count:,}, so {effect}."
            for title, count in counts.items()
            if count < needed
        ]


def _keep_familiar(outcomes: Outcomes) -> Outcomes:
    """New rows pass the same test before they are answered, so the promise is about these."""
    kept = sorted(set(range(len(outcomes.are_right))) - set(outcomes.unfamiliar))
    return Outcomes.model_construct(
        probabilities=[outcomes.probabilities[n] for n in kept],
        are_right=[outcomes.are_right[n] for n in kept],
        forecast=outcomes.forecast,
    )


def _title(field: Field) -> str:
    return f"field {field.name!r}"


def _choose_set(field: Field, answer: FieldAnswer, floor: float) -> list[object]:
    """Likeliest first. It has the reported value, so that it is never empty."""
    chances = list((answer.probabilities or {}).values())
    reported = answer.value if isinstance(answer.value, list) else [answer.value]
    indices = {n for n, chance in enumerate(chances) if chance >= floor}
    indices |= {field.find(value) for value in reported}
    return [field.values[n] for n in sorted(indices, key=lambda n: (-chances[n], n))]
