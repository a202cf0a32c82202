"""Numeric ranges as exact decimals."""

import math
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction

from treeserve_client.wire.errors import quote
from treeserve_client.wire.limits import MAX_DIGITS, MAX_VALUES


def expand_grid(
    minimum: float, maximum: float, step: float, *, from_zero: bool, excluded: Collection[float]
) -> tuple[tuple[str, ...], str]:
    """The text of each value, all with the same number of decimals, and the text of the step.

    The grid is counted from `minimum`, or from zero as JSON Schema's `multipleOf` is. It
    stops short of a bound that is `excluded`.
    """
    if minimum > maximum:
        raise ValueError(f"minimum {quote(minimum)} is above maximum {quote(maximum)}")
    # Through repr, 0.1 is one tenth and not the double nearest to it.
    low, high, spacing = (Fraction(repr(number)) for number in (minimum, maximum, step))
    first = math.ceil(low / spacing) * spacing if from_zero else low
    if first == low and minimum in excluded:
        first += spacing
    count = (high - first) // spacing + 1
    if first + (count - 1) * spacing == high and maximum in excluded:
        count -= 1
    if count < 1:
        raise ValueError(f"no multiple of {quote(step)} lies between minimum and maximum")
    if count > MAX_VALUES:
        figure = f"{count:,}" if count < 10**MAX_DIGITS else f"{Decimal(count):.0e}"
        raise ValueError(f"the range has {figure} values; the limit is {MAX_VALUES:,}")

    places = max(_count_decimals(first), _count_decimals(spacing))
    start, stride = int(first * 10**places), int(spacing * 10**places)
    units = range(start, start + count * stride, stride)
    if places > MAX_DIGITS or max(abs(start), abs(units[-1]), stride) >= 10**MAX_DIGITS:
        raise ValueError(f"the range needs more than {MAX_DIGITS} digits")
    return tuple(_write(unit, places) for unit in units), _write(stride, places)


def _count_decimals(number: Fraction) -> int:
    places = 0
    while 10**places % number.denominator:
        places += 1
    return places


def _write(units: int, places: int) -> str:
    return f"{Decimal(units).scaleb(-places):f}"
