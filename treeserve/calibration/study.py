"""What `calibrate`, `evaluate` and `suggest` share: a client, a task and some rows."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from decision.schema.parse import read_fields
from tokentree import log
from treeserve.calibration.options import sort_options
from treeserve.calibration.rows.dataset import SUGGESTED_COLUMN, Dataset
from treeserve.calibration.rows.opening import open_sources
from treeserve.calibration.scoring.cache import ScoreCache
from treeserve.calibration.scoring.scorer import RowScorer
from treeserve.calibration.task import read_task
from treeserve_client.client import Client
from treeserve_client.schemas import Schema
from treeserve_client.wire.contexts import write_text
from treeserve_client.wire.response import Role


class Study:
    """Making one checks the options, the task and the labels, and starts no model.

    Raises `FileError` or `InvalidRequestError`.
    """

    def __init__(
        self, client: Client, schema: Schema, table: object, options: Mapping[str, Any]
    ) -> None:
        self.client = client
        self.settings, task_keys = sort_options(options)
        self.task = read_task(schema, task_keys, self.settings)
        fields = read_fields(self.task)
        label_columns = [*(field.name for field in fields), SUGGESTED_COLUMN]
        examples = [write_text(example.context) for example in self.task.examples]
        spec = self.settings.context.for_task(
            self.task.model_dump(include={"schema_", "chunk_tokens"})
        )
        sources = open_sources(table, replace(self.settings, context=spec), label_columns)
        self.dataset = Dataset(sources, fields, examples)
        self.failed: set[int] = set()
        self.warnings: list[str] = []
        """For a report, which is read by people who never saw the log."""
        self._cache = ScoreCache.open_default(self.settings.cache, self.warn)
        self._scorers: dict[Role, asyncio.Task[RowScorer]] = {}

    async def find_scorer(self, role: Role) -> RowScorer:
        """It is prepared once. So a drafter that never wakes is waited for only once."""
        if role not in self._scorers:
            scorer = RowScorer(self.client, self.task, role, self._cache)
            self._scorers[role] = asyncio.create_task(scorer.prepare())
        return await self._scorers[role]

    def warn(self, message: str) -> None:
        log.warn(message)
        self.warnings.append(log.as_one_line(message))

    def leave_out(self, row: int, cause: str) -> None:
        self.failed.add(row)
        self.warn(f"{self.dataset.rows[row].place} is left out: {cause}")
