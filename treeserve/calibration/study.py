"""Runs a file's rows through a model, to evaluate or to calibrate it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from decision import DecisionError, DecisionRequest, DecisionResponse
from decision.answers.fields import VariableScores
from decision.calibration.compatibility import describe_setup
from decision.calibration.profile import Setup
from decision.errors import UnavailableError, quote_first
from decision.response import Result, Role
from decision.schema.field import list_variables
from decision.schema.parse import parse_schema
from treeserve.backend import Backend
from treeserve.batches import Batcher
from treeserve.calibration.calibrator import Scored
from treeserve.calibration.corrections import RowScores
from treeserve.calibration.labels import read_labels
from treeserve.calibration.marks import Marks
from treeserve.files.source import Source, blaming
from treeserve.files.table import FileError
from treeserve.terminal import show_progress, warn

# Every probability is held in memory.
MAX_PROBABILITIES = 10_000_000
_WAKING_S = 600


class Study:
    """Making one checks the labels, and needs no model."""

    _response: DecisionResponse

    def __init__(self, request: Mapping[str, Any], source: Source, backend: Backend) -> None:
        self._request, self._source, self._backend = request, source, backend
        self.fields = parse_schema(request["schema"])
        self.num_failed = 0
        num_values = sum(len(variable.texts) for variable in list_variables(self.fields))
        with blaming(source.path):
            if source.num_rows > (limit := MAX_PROBABILITIES // max(num_values, 100)):
                raise FileError(f"has {source.num_rows:,} rows; this schema's limit is {limit:,}")
            self.labels = read_labels(source.table, self.fields)
            shown = {example["context"].strip() for example in request.get("examples", [])}
            texts = enumerate(text for _, text in source.read_texts())
            self.rows = {n for n, text in texts if str(text).strip() not in shown}
            """All but the examples, whose answers the model can read."""
            self.num_examples = source.num_rows - len(self.rows)
            if self.num_examples and not self.rows:
                raise FileError("has only rows that are examples, so it would measure nothing")

    @property
    def setup(self) -> Setup:
        """Once rows have been scored."""
        settled = self._response.model_dump(include={"prompt_version", "scoring", "demonstrations"})
        request = DecisionRequest.from_data({**self._request, **settled, "contexts": [""]})
        return describe_setup(request, self.fields)

    @property
    def model(self) -> str | None:
        """The name of the one that scored, if any row could be sent."""
        return self._response.model if hasattr(self, "_response") else None

    async def mark(self) -> Marks:
        rows = {n for n in self.rows if self.labels[n].by_field}
        if not rows:
            names = quote_first([field.name for field in self.fields])
            raise FileError(f"{self._source.path}: has no labels in a column named {names}")
        await self._backend.start()
        marks = Marks(self.fields)
        async for n, result in self._run(self._request, rows, "target"):
            marks.add(result.fields, self.labels[n])
        return marks

    async def score(self, role: Role) -> Scored:
        request = {**self._request, "cascade": 0.0 if role == "draft" else False}
        rows = {
            n: self._read_scores(result)
            async for n, result in self._run(request, self.rows, role)
            if result.answered_by in (None, role)
        }
        if not rows or role not in self._response.weights:
            raise UnavailableError(f"the {role} answered none of the rows")
        return Scored(self._response.weights[role], rows)

    async def wake_drafter(self) -> None:
        deadline = time.monotonic() + _WAKING_S
        request = {**self._request, "cascade": 0.0, "contexts": ["-"]}
        while warnings := (await self._backend.decide(request)).warnings:
            if not warnings[0].endswith("none is up") or time.monotonic() > deadline:
                raise UnavailableError(warnings[0])
            await asyncio.sleep(1)

    async def _run(
        self, request: Mapping[str, Any], rows: set[int], role: Role
    ) -> AsyncGenerator[tuple[int, Result]]:
        async def send(texts: list[str]) -> DecisionResponse:
            self._response = response = await self._backend.decide({**request, "contexts": texts})
            if role == "draft" and response.warnings:
                raise UnavailableError(response.warnings[0])
            return response

        numbered = enumerate(self._source.read_texts())
        items = (((n, row.line), text) for n, (row, text) in numbered if n in rows)
        with show_progress() as bar:
            task = bar.add_task(f"Scoring with the {role}", total=len(rows))
            async with aclosing(Batcher(send, warn).run(items)) as batches:
                async for batch in batches:
                    bar.advance(task, len(batch))
                    for (n, line), outcome in batch:
                        if not isinstance(outcome, DecisionError):
                            yield n, outcome
                        elif role == "target":
                            self.num_failed += 1
                            warn(f"line {line} is left out: {outcome.message}")

    def _read_scores(self, result: Result) -> RowScores:
        scores: RowScores = {}
        for field in self.fields:
            chances = list((result.fields[field.name].probabilities or {}).values())
            own = [[chance, 1 - chance] for chance in chances] if field.label_counts else [chances]
            scores |= {
                v.id: VariableScores(row, None, 0)
                for v, row in zip(field.variables, own, strict=True)
            }
        return scores
