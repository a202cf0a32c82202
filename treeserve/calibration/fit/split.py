"""Which rows fit a profile, and which set its thresholds."""

import random
from collections.abc import Mapping
from typing import Self

from decision.calibration.thresholds import count_rows_for_error
from treeserve.calibration.rows.dataset import Record
from treeserve.files.table import FileError
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.profile import MAX_HELD_OUT_ROWS

MIN_ROWS = 20
# Every request carries a mark for each field of each held-out row.
_MAX_HELD_OUT_MARKS = 80_000


class Split:
    """Guarantees need labelled rows that are drawn at random, and that no fit has seen.

    Adding suggested or unlabelled rows leaves the held-out rows as they were.
    """

    def __init__(
        self, records: Mapping[int, Record], num_fields: int, held_out_share: float
    ) -> None:
        drawn = _shuffle([n for n, record in records.items() if _is_drawn(record)])
        limit = min(MAX_HELD_OUT_ROWS, _MAX_HELD_OUT_MARKS // num_fields)
        self.held_out = drawn[: min(limit, round(held_out_share * len(drawn)))]
        self.fitted = _shuffle(list(records.keys() - self.held_out))
        self.reserved: list[int] = []
        """Unlabelled rows that no fit sees, and that set a cascade's threshold."""
        self._records = records

    @classmethod
    def for_profile(
        cls,
        records: Mapping[int, Record],
        num_fields: int,
        held_out_share: float,
        agreement: float | None = None,
        confidence: float = 0.95,
    ) -> Self:
        """Raises `FileError` if the rows are too few."""
        split = cls(records, num_fields, held_out_share)
        if len(records) < MIN_ROWS or not split.fitted:
            raise FileError(f"has {len(records)} usable rows; calibration needs {MIN_ROWS} or more")
        if agreement:
            split._reserve_for_cascade(agreement, confidence)
        return split

    def _reserve_for_cascade(self, agreement: float, confidence: float) -> None:
        """Only if most rows are unlabelled. Labels are too dear, so cross-validation stands in."""
        needed = count_rows_for_error(1 - agreement, confidence)
        records = [self._records[n] for n in self.fitted]
        unlabelled = [n for n in self.fitted if not self._records[n].labels.by_field]
        # What `suggest` leaves of a pool is easier than new rows will be.
        is_random = not any(record.is_suggested for record in records)
        if is_random and 2 * len(unlabelled) > len(records) and len(unlabelled) // 2 >= needed:
            self.reserved = unlabelled[: len(unlabelled) // 2]
            reserved = set(self.reserved)
            self.fitted = [n for n in self.fitted if n not in reserved]
        elif len(self.fitted) < needed:
            raise FileError(
                f"has {len(self.fitted):,} rows that are not held out; an agreement of {agreement}"
                f" needs {needed:,}, labelled or not"
            )


def _is_drawn(record: Record) -> bool:
    is_readable = not isinstance(record.text, DecisionError)
    return bool(record.labels.by_field) and not record.is_suggested and is_readable


def _shuffle(rows: list[int]) -> list[int]:
    return random.Random(0).sample(sorted(rows), len(rows))
