"""Finds the floors below which a row counts as unlike a profile's own."""

from collections.abc import Sequence

import numpy as np

from decision.schema.field import Field
from treeserve.calibration.scoring.scores import Embedded, Scored
from treeserve_client.wire.profile import Familiarity

# About this share of ordinary rows will be taken for unfamiliar.
_OUTLIERS = 0.01
# Each field is a chance for a false alarm, so a mass must be far below the usual.
_MASS_MARGIN = 0.5


def find_floors(
    fields: Sequence[Field], rows: Sequence[int], scored: Scored | None, embedded: Embedded | None
) -> Familiarity:
    """No held-out row may be among `rows`, or the guarantees would not hold."""
    label_masses = {}
    by_row = [scored.read_label_masses(fields, n) for n in rows] if scored else []
    for field in fields:
        if masses := [mass for own in by_row if (mass := own[field.name]) is not None]:
            label_masses[field.name] = _MASS_MARGIN * _find_lowest(masses)
    if embedded is None:
        return Familiarity(label_masses=label_masses)
    vectors = np.array([embedded.vectors[n] for n in rows])
    others = vectors.sum(0) - vectors  # as a new row is no part of the mean
    similarities = (vectors * others).sum(1) / np.linalg.norm(others, axis=1).clip(1e-9)
    # Less what rounding can take from a copy of that row.
    return Familiarity(label_masses=label_masses, similarity=_find_lowest(similarities) - 1e-3)


def _find_lowest(numbers: Sequence[float] | np.ndarray) -> float:
    return float(np.quantile(numbers, _OUTLIERS, method="lower"))
