"""`treeserve decide`: a table in, and the same table with each row's answers out."""

import hashlib
import json
from contextlib import AbstractContextManager, aclosing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from decision import DecisionError, DecisionRequest, DecisionResponse
from decision.schema.parse import read_fields
from treeserve.backend import Backend
from treeserve.calibration.drift import DriftMonitor
from treeserve.files.output import Checkpoint, Output, open_output
from treeserve.files.source import Source
from treeserve.files.table import FileError, Row, is_same_name
from treeserve.files.writing import RowFormat
from treeserve.terminal import show_progress, warn
from treeserve_client.batches import Batcher, Outcome

_ERROR = "error"
_Key: TypeAlias = tuple[str | None, str]
"""A field, or none for the whole row, and which part of its answer."""


class Labelling:
    def __init__(self, request: dict[str, Any], source: Source, output_path: Path | None) -> None:
        if output_path and output_path.exists() and output_path.samefile(source.path):
            raise FileError(f"{output_path}: is the input; choose another name for the output")
        self._request, self._source, self._output_path = request, source, output_path
        self._names = _name_columns(source.table.columns, request)
        self._format = RowFormat.like(
            source, [*source.table.columns, *self._names.values()], output_path
        )
        parsed = DecisionRequest.from_data(request | {"contexts": [""]})
        self._may_spare_target = parsed.first_role == "embedder"
        self._drift = DriftMonitor(parsed)

    async def run(self, backend: Backend, stdout: BinaryIO, overwrite: bool) -> Checkpoint:
        with self._open_output(await backend.find_model(), stdout, overwrite) as output:
            done = output.checkpoint
            if not self._may_spare_target:
                await backend.start()
            if not done.num_bytes:
                output.append(self._format.write_header())
            request = self._request | {"top_probabilities": 0}

            async def send(texts: list[str]) -> DecisionResponse:
                keys = {"contexts": texts, "prompt_version": done.prompt_version}
                response = await backend.decide(request | keys)
                done.prompt_version = response.prompt_version
                return response

            remaining = islice(self._source.read_texts(), done.num_rows, None)
            with show_progress(is_wanted=not (output.file is stdout and stdout.isatty())) as bar:
                task = bar.add_task(
                    "Labelling", total=self._source.num_rows, completed=done.num_rows
                )
                async with aclosing(Batcher(send, warn).run(remaining)) as batches:
                    async for batch in batches:
                        data = self._format.write_rows(self._label(*pair) for pair in batch)
                        num_failed = sum(isinstance(o, DecisionError) for _, o in batch)
                        output.append(data, len(batch), num_failed)
                        bar.advance(task, len(batch))
                        self._drift.add(o for _, o in batch if not isinstance(o, DecisionError))
        if warning := self._drift.write_warning():
            warn(f"{self._source.path}: {warning}")
        return done

    def _open_output(
        self, model: str, stdout: BinaryIO, overwrite: bool
    ) -> AbstractContextManager[Output]:
        options = dict(self._request)
        version, examples = options.pop("prompt_version", None), options.pop("examples", None)
        if self._output_path is None:
            return nullcontext(Output(stdout, Checkpoint(job={}, prompt_version=version)))
        job = {
            "input": f"{self._source.digest()} {self._source.encoding}",
            "column": self._source.table.text_column,
            "schema": _digest(options.pop("schema")),
            "profile": _digest(options.pop("calibration", None)),
            "set of examples": _digest(examples) if examples else "",
            "set of options": json.dumps(options, sort_keys=True),
            "model": model,
        }
        return open_output(
            self._output_path, Checkpoint(job=job, prompt_version=version), overwrite
        )

    def _label(self, row: Row, outcome: Outcome) -> dict[str, Any]:
        if isinstance(outcome, DecisionError):
            return row.cells | {self._names[None, _ERROR]: f"line {row.line}: {outcome.message}"}
        added: dict[_Key, object] = {(None, "model"): outcome.model}
        added[None, "reasoning"] = outcome.reasoning or ""
        for name, field in outcome.fields.items():
            added[name, "value"] = field.value
            added[name, "probability"] = round(field.probability, 4)
            added[name, "set"], added[name, "abstain"] = field.prediction_set, field.abstain
        return row.cells | {name: added[key] for key, name in self._names.items() if key in added}


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def _name_columns(taken: list[str], request: dict[str, Any]) -> dict[_Key, str]:
    """Of the added columns. The input's own keep their names."""
    wanted: dict[_Key, str] = {}
    for field in read_fields(request):
        wanted[field.name, "value"] = field.name
        wanted[field.name, "probability"] = f"{field.name}_probability"
        if "coverage" in request:
            wanted[field.name, "set"] = f"{field.name}_set"
        if "max_error" in request:
            wanted[field.name, "abstain"] = f"{field.name}_abstain"
    if "reasoning_tokens" in request:
        wanted[None, "reasoning"] = "reasoning"
    if "cascade" in request:
        wanted[None, "model"] = "model"
    names: dict[_Key, str] = {}
    for key, name in (wanted | {(None, _ERROR): _ERROR}).items():
        while any(is_same_name(name, other) for other in [*taken, *names.values()]):
            name = f"predicted_{name}"
        names[key] = name
    return names
