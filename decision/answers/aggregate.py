"""From a field's probabilities to the value that is reported. Values are given by index."""

from collections.abc import Sequence

from decision.schema.field import Field

# Rounding must not decide a tie, nor whether a sum reaches a quantile.
_TOLERANCE = 1e-12


def choose(field: Field, probabilities: Sequence[float]) -> int:
    if field.aggregate == "median":
        return quantile(field, probabilities, 0.5)
    if field.aggregate == "mean":
        mean = expect(field, probabilities) or 0
        span = (field.ascending[-1][0] - field.ascending[0][0]) or 1
        nearness = {index: -abs(value - mean) / span for value, index in field.ascending}
        return _first_best([nearness[index] for index in range(len(nearness))])
    return _first_best(probabilities)


def choose_labels(probabilities: Sequence[float], counts: range) -> set[int]:
    """The likeliest set of an allowed size, if labels are independent."""
    ranked = sorted(range(len(probabilities)), key=lambda index: -probabilities[index])
    num_likely = sum(probability > 0.5 for probability in probabilities)
    return set(ranked[: min(max(num_likely, counts[0]), counts[-1])])


def expect(field: Field, probabilities: Sequence[float]) -> float | None:
    """The mean of a numeric field, given that it is not null."""
    total = sum(probabilities[index] for _, index in field.numbers)
    return sum(value * probabilities[i] for value, i in field.numbers) / total if total else None


def quantile(field: Field, probabilities: Sequence[float], level: float) -> int:
    """The lowest value whose cumulative probability reaches `level`."""
    total = 0.0
    for _, index in field.ascending:
        total += probabilities[index]
        if total >= level - _TOLERANCE:
            return index
    return field.ascending[-1][1]


def _first_best(scores: Sequence[float]) -> int:
    threshold = max(scores) - _TOLERANCE
    return next(index for index, score in enumerate(scores) if score >= threshold)
