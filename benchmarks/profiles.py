"""Answers under profiles, which are made and applied by the commands' own code."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.marking import Answer
from benchmarks.tasks import Row, Task
from treeserve_client.backend import Backend
from treeserve.calibration.cache import ScoreCache
from treeserve.calibration.calibrator import Calibrator, CascadeGoal
from treeserve.calibration.dataset import Dataset, Record
from treeserve.calibration.labels import Labels
from treeserve.calibration.split import DEFAULT_HELD_OUT
from treeserve.calibration.study import Study
from treeserve.calibration.suggestions import suggest_rows
from treeserve.files.source import Sources
from treeserve.learning.names import list_name_texts
from treeserve_client.wire.profile import Profile

CONFIDENCE = 0.95
_NUM_TIMED_ALONE = 100


class Profiler:
    """Of one task."""

    def __init__(self, task: Task, backend: Backend, cache: ScoreCache) -> None:
        self._task, self._backend, self._cache = task, backend, cache

    async def calibrate(
        self,
        rows: list[Row],
        *,
        is_labelled: bool = True,
        has_embedder: bool = True,
        agreement: float | None = None,
    ) -> Profile:
        study, records = self._open(rows)
        fields = self._task.fields
        embedded = await study.embed(records, list_name_texts(fields)) if has_embedder else None
        scored = await study.score("target", records)
        records = records if is_labelled else _hide_labels(records)
        goal = CascadeGoal(agreement, CONFIDENCE) if agreement else None
        calibrator = Calibrator(fields, study.setup, records, scored, embedded, goal)
        return calibrator.calibrate(calibrator.split(DEFAULT_HELD_OUT), "")[0]

    async def suggest(self, pool: list[Row], num_rows: int, num_rounds: int) -> list[Row]:
        """Each round knows the labels of the rounds before it."""
        study, records = self._open(pool)
        embedded = await study.embed(records, list_name_texts(self._task.fields))
        chosen: list[int] = []
        for number in range(1, num_rounds + 1):
            known = _hide_labels(records) | {n: records[n] for n in chosen}
            wanted = num_rows * number // num_rounds - len(chosen)
            chosen += suggest_rows(self._task.fields, known, embedded, wanted)
        return [pool[n] for n in chosen]

    async def answer(self, rows: list[Row], profile: Profile, **keys: Any) -> list[Answer]:
        study, records = self._open(rows, calibration=profile, **keys)
        return [
            {
                "values": {name: field.value for name, field in fields.items()},
                "expected": {name: field.expected_value for name, field in fields.items()},
                "fields": fields,
                "escalated": study.answered_by[n] == "target",
            }
            for n, fields in (await study.answer(set(records))).items()
        ]

    async def time_cascade(self, texts: list[str], profile: Profile) -> dict[str, float]:
        """The target alone comes second, so that the prefix cache can only help it."""
        request = {"schema": self._task.schema}
        await self._backend.decide(request | {"contexts": ["-"]})  # caches the prefix
        rates = {}
        for name, keys, own in [
            ("cascade", {"calibration": profile, "cascade": True}, texts),
            ("target", {}, texts[:_NUM_TIMED_ALONE]),
        ]:
            started = time.perf_counter()
            await self._backend.decide(request | keys | {"contexts": own})
            rates[f"{name}_rows_per_s"] = len(own) / (time.perf_counter() - started)
        return rates | {"speed_up": rates["cascade_rows_per_s"] / rates["target_rows_per_s"]}

    def _open(self, rows: list[Row], **keys: Any) -> tuple[Study, dict[int, Record]]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            path.write_text("".join(json.dumps({"text": r.text} | r.truth) + "\n" for r in rows))
            dataset = Dataset(Sources([path]), self._task.fields)
        request = {"schema": self._task.schema} | keys
        return Study(request, dataset, self._backend, self._cache), dataset.rows


def _hide_labels(records: dict[int, Record]) -> dict[int, Record]:
    return {n: record._replace(labels=Labels({}, False)) for n, record in records.items()}
