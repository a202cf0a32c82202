"""Every variable's correction: fitted where there are labels, and otherwise for label bias."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy.special import logit

from decision.answers.fields import VariableScores
from decision.calibration.correction import centre
from decision.calibration.profile import Correction
from decision.schema.field import Field
from treeserve.calibration.fit import fit_correction
from treeserve.calibration.labels import Label

RowScores: TypeAlias = dict[str, VariableScores]
"""One row's, by variable."""

MIN_FIT_ROWS = 10
# Every request carries the matrices.
_MAX_MATRIX_WEIGHTS = 256**2


def fit_corrections(
    fields: Sequence[Field], rows: Sequence[RowScores], labels: Sequence[Mapping[str, Label]]
) -> dict[str, Correction]:
    corrections: dict[str, Correction] = {}
    room = _MAX_MATRIX_WEIGHTS
    for field in fields:
        scores = {
            v.id: np.array([row[v.id].probabilities for row in rows]) for v in field.variables
        }
        known = {n: own[field.name] for n, own in enumerate(labels) if field.name in own}
        if len(known) < MIN_FIT_ROWS:
            corrections |= _even_out_labels(scores) if field.label_counts else _even_out(scores)
            continue
        for index, (variable_id, probabilities) in enumerate(scores.items()):
            truths = [index not in k if field.label_counts else min(k) for k in known.values()]
            corrections[variable_id] = correction = fit_correction(
                probabilities[list(known)], np.array(truths, int), len(field.texts) ** 2 <= room
            )
            room -= len(correction.matrix) ** 2
    return corrections


def _even_out(scores: Mapping[str, np.ndarray]) -> dict[str, Correction]:
    """Divides by the mean prediction, as if the values were equally common."""
    return {id_: _shift(-centre(rows.mean(0))) for id_, rows in scores.items()}


def _even_out_labels(scores: Mapping[str, np.ndarray]) -> dict[str, Correction]:
    """Most labels apply to few rows, so each is brought to the mean of them all, not to a half."""
    means = np.array([rows[:, 0].mean() for rows in scores.values()]).clip(1e-9, 1 - 1e-9)
    shifts = logit(means.mean()) - logit(means)
    return {id_: _shift(np.array([s, 0])) for id_, s in zip(scores, shifts, strict=True)}


def _shift(bias: np.ndarray) -> Correction:
    return Correction(method="label bias", bias=np.round(bias, 6).tolist())
