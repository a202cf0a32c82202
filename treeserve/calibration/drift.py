"""Whether a file's rows are clearly unlike those that its profile was made with."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from decision.answers.fields import weigh_decision
from decision.schema.field import Field, list_fixed
from decision.schema.parse import read_fields
from treeserve.calibration.rows.labels import as_label
from treeserve_client.wire.profile import Reference
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer, Result

_LEVELS = np.linspace(0.05, 0.95, 19)
# The reference comes from cross-validation, and so differs a little from the final fit's answers.
_TOLERANCE = 0.1
_FALSE_ALARM_CHANCE = 0.001


def make_reference(
    fields: Sequence[Field],
    answers: Sequence[Mapping[str, FieldAnswer]],
    similarities: Sequence[float],
) -> Reference:
    def find_quantiles(numbers: Sequence[float]) -> list[float]:
        # Rounded down, so that a row which is only as sure as these is not below them.
        return (np.floor(1e4 * np.quantile(numbers, _LEVELS)) / 1e4).tolist() if numbers else []

    fields = list_fixed(fields)
    counts = Counter(key for own in answers for key in _list_reported(fields, own))
    return Reference(
        num_rows=len(answers),
        probabilities=find_quantiles([*map(weigh_decision, answers)]),
        similarities=find_quantiles(similarities),
        shares={
            f.name: [round(counts[f.name, n] / len(answers), 3) for n in range(len(f.values))]
            for f in fields
        },
    )


class DriftMonitor:
    """Keeps only counts, so a file may have any length."""

    def __init__(self, request: Task) -> None:
        fit, self._fields = request.fit, list_fixed(read_fields(request))
        stage = fit and (fit.cascade if request.cascade is True else fit.target)
        # Another threshold than the profile's changes the answers by itself.
        self._reference = stage.reference if stage and isinstance(request.cascade, bool) else None
        self._num_rows = 0
        self._reported = Counter[tuple[str, int]]()
        self._num_less_sure = self._num_less_similar = np.zeros(1)
        """Than each of the reference's quantiles."""

    def add(self, results: Iterable[Result]) -> None:
        if (reference := self._reference) is None:
            return
        for result in results:
            self._num_rows += 1
            self._reported.update(_list_reported(self._fields, result.fields))
            is_less_sure = np.less(weigh_decision(result.fields), reference.probabilities)
            self._num_less_sure = self._num_less_sure + is_less_sure
            if result.similarity is not None:
                is_less_similar = np.less(result.similarity, reference.similarities)
                self._num_less_similar = self._num_less_similar + is_less_similar

    def write_warning(self) -> str | None:
        if not (self._reference and self._num_rows):
            return None
        if not (signs := list(self._find_signs(self._reference))):
            return None
        return (
            f"these rows are unlike the profile's: {'; '.join(signs[:3])}. Its probabilities"
            " and guarantees may not hold for them. Calibrate again, on rows like these."
        )

    def _find_signs(self, reference: Reference) -> Iterator[str]:
        """A share must differ by `_TOLERANCE` more than sampling explains."""
        # The two-sample Kolmogorov-Smirnov bound, at `_FALSE_ALARM_CHANCE`.
        spread = (1 / self._num_rows + 1 / reference.num_rows) / 2
        margin = _TOLERANCE + math.sqrt(spread * math.log(2 / _FALSE_ALARM_CHANCE))
        for counts, how in [
            (self._num_less_similar, "further from its texts"),
            (self._num_less_sure, "answered less surely"),
        ]:
            if len(counts) == len(_LEVELS):
                shares = counts / self._num_rows
                if (gaps := shares - _LEVELS).max() > margin:
                    share, level = shares[gaps.argmax()], _LEVELS[gaps.argmax()]
                    yield f"{share:.0%} are {how} than {1 - level:.0%} of its own rows"
        for field in self._fields:
            changes = [
                (self._reported[field.name, n] / self._num_rows, usual, value)
                for n, (value, usual) in enumerate(
                    zip(field.values, reference.shares.get(field.name, []), strict=False)
                )
            ]
            share, usual, value = max(changes, key=lambda c: abs(c[0] - c[1]), default=(0, 0, None))
            if abs(share - usual) > margin:
                shown = json.dumps(value, ensure_ascii=False)
                yield f"{field.name!r} is {shown} in {share:.0%} of them, against {usual:.0%}"


def _list_reported(
    fields: Sequence[Field], answers: Mapping[str, FieldAnswer]
) -> Iterator[tuple[str, int]]:
    return ((f.name, index) for f in fields for index in as_label(f, answers[f.name].value))
