"""Which rows to label next."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin

from decision.schema.field import Field
from treeserve.calibration.fit.corrections import MIN_FIT_ROWS, Observations, learn

# Clustering takes time in rows times clusters.
_MAX_CANDIDATES_PER_ROW = 20


def select_rows(fields: Sequence[Field], evidence: Observations, num_rows: int) -> list[int]:
    """Unlabelled rows that each stand for many others, and about which the labels say least."""
    rows = np.flatnonzero([not labels for labels in evidence.labels])
    doubts = _measure_doubts(fields, evidence)[rows]
    kept = np.argsort(-doubts, kind="stable")[: _MAX_CANDIDATES_PER_ROW * num_rows]
    rows, doubts, vectors = rows[kept], doubts[kept], evidence.vectors[rows[kept]]
    if len(rows) <= num_rows:
        return list(rows.tolist())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of equal vectors
        clusters = KMeans(num_rows, random_state=0).fit(vectors, sample_weight=doubts)
    weights = np.bincount(clusters.labels_, doubts, num_rows)
    nearest = pairwise_distances_argmin(clusters.cluster_centers_[np.argsort(-weights)], vectors)
    # Two centres may share their nearest row, and then the most doubtful rows fill up.
    chosen = [*dict.fromkeys([*nearest, *range(num_rows)])][:num_rows]
    return list(rows[chosen].tolist())


def _measure_doubts(fields: Sequence[Field], evidence: Observations) -> np.ndarray:
    """For each row: how close its two likeliest values are, summed over the variables."""
    known = [f for f in fields if sum(f.name in own for own in evidence.labels) >= MIN_FIT_ROWS]
    doubts = np.full(len(evidence.labels), 1e-6)
    for probabilities in learn(known, evidence).unseen.values():
        ranked = np.sort(np.pad(probabilities, [(0, 0), (1, 0)]), axis=1)
        doubts += 1 - (ranked[:, -1] - ranked[:, -2])
    return doubts
