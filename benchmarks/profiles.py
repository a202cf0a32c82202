"""Answers under profiles, which are made as a user makes them."""

import time
from typing import Any

import pyarrow as pa

import treeserve
from benchmarks.marking import Answer
from benchmarks.tasks import Row, Task
from treeserve import Client, Profile
from treeserve.calibration.answering import Answerer
from treeserve.calibration.rows.label_lists import UNKNOWN, as_text
from treeserve.calibration.study import Study

_NUM_TIMED_ALONE = 100


class Profiler:
    """Of one task."""

    def __init__(self, task: Task, client: Client) -> None:
        self._task, self._client, self._schema = task, client, task.schema

    def calibrate(self, rows: list[Row], *, is_labelled: bool, **options: Any) -> Profile:
        table = self._tabulate(rows if is_labelled else _hide_labels(rows))
        return treeserve.calibrate(self._client, self._schema, table, **options)

    def suggest(self, pool: list[Row], num_rows: int, num_rounds: int) -> list[Row]:
        """Each round knows the labels of the rounds before it."""
        by_text, chosen = {row.text: row for row in pool}, list[Row]()
        for number in range(1, num_rounds + 1):
            known = self._tabulate(chosen + _hide_labels(pool))
            wanted = num_rows * number // num_rounds - len(chosen)
            table = treeserve.suggest(self._client, self._schema, known, wanted, held_out=0)
            chosen += [by_text[text] for text in table["text"].to_pylist()]
        return chosen

    def answer(self, rows: list[Row], profile: Profile, **options: Any) -> list[Answer]:
        """From the cache, as `evaluate` gets them. Its report lacks each row's answer."""
        options["calibration"] = profile
        study = Study(self._client, self._schema, self._tabulate(rows), options)
        results = self._client.call(Answerer(study).answer, study.dataset.rows)
        return [
            {
                "values": {name: field.value for name, field in result.fields.items()},
                "expected": {name: field.expected_value for name, field in result.fields.items()},
                "fields": result.fields,
                "escalated": result.answered_by in (None, "target"),
            }
            for result in results.values()
        ]

    def time_cascade(self, texts: list[str], profile: Profile) -> dict[str, float]:
        """The target alone comes second, so that the prefix cache can only help it."""
        self._client.decide(self._schema, [texts[0][::-1]])  # caches the prefix
        rates = {}
        for name, options, own in [
            ("cascade", {"calibration": profile, "cascade": True}, texts),
            ("target", {}, texts[:_NUM_TIMED_ALONE]),
        ]:
            request = {"schema": self._schema, "contexts": own} | options
            started = time.perf_counter()
            self._client.call(self._client.backend.decide, request)
            rates[f"{name}_rows_per_s"] = len(own) / (time.perf_counter() - started)
        return rates | {"speed_up": rates["cascade_rows_per_s"] / rates["target_rows_per_s"]}

    def _tabulate(self, rows: list[Row]) -> pa.Table:
        labels = {
            field.name: [as_text(row.truth.get(field.name, UNKNOWN)) for row in rows]
            for field in self._task.fields
        }
        return pa.table({"text": [row.text for row in rows], **labels})


def _hide_labels(rows: list[Row]) -> list[Row]:
    return [Row(row.text, {}) for row in rows]
