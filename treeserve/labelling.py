"""`treeserve decide`: a table in, and the same table with each row's answers out."""

import hashlib
import json
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from decision import DecisionError, DecisionRequest, DecisionResponse
from treeserve.backend import Backend
from treeserve.calibration.drift import DriftMonitor
from treeserve.columns import AnswerColumns
from treeserve.files.formats import FileFormat
from treeserve.files.output import Checkpoint, Output, open_output
from treeserve.files.source import Source, Sources
from treeserve.files.table import Cells, FileError, Row
from treeserve.files.writing import RowFormat
from treeserve.terminal import show_progress, warn
from treeserve_client.batches import Batcher
from treewire.contexts import Context


class Labelling:
    def __init__(
        self,
        request: dict[str, Any],
        sources: Sources,
        output_path: Path | None,
        *,
        probabilities: bool = False,
        escapes_formulas: bool = True,
    ) -> None:
        self._request, self._sources, self._path = request, sources, output_path
        self._has_probabilities, self._escapes_formulas = probabilities, escapes_formulas
        self._answers = AnswerColumns(request, sources.columns, probabilities=probabilities)
        self._parquet = None
        if output_path:
            _check_apart(output_path, sources)
        if output_path and FileFormat.of(output_path.name) == FileFormat("parquet"):
            from treeserve.files.parquet_output import ParquetOutput  # pyarrow is slow to import

            self._parquet = ParquetOutput(output_path, sources, self._answers)
            self._format = RowFormat(self._answers.names)
        else:
            columns = [*sources.columns, *self._answers.names]
            self._format = RowFormat.like(sources, columns, output_path, escapes_formulas)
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
            await self._label_rest(backend, output, not (output.file is stdout and stdout.isatty()))
            output.end(self._format.write_footer())
        if warning := self._drift.write_warning():
            warn(f"{self._sources.name}: {warning}")
        return done

    async def _label_rest(self, backend: Backend, output: Output, shows_progress: bool) -> None:
        request, done = self._request | self._answers.request_keys, output.checkpoint

        async def send(contexts: list[Context]) -> DecisionResponse:
            keys = {"contexts": contexts, "prompt_version": done.prompt_version}
            response = await backend.decide(request | keys)
            done.prompt_version = response.prompt_version
            return response

        rows = islice(self._sources.read_rows(), done.num_rows, None)
        items = ((self._keep(source, row), source.read_context(row)) for source, row in rows)
        with show_progress(shows_progress) as bar:
            task = bar.add_task("Labelling", total=self._sources.num_rows, completed=done.num_rows)
            async with aclosing(Batcher(send, warn).run(items)) as batches:
                async for batch in batches:
                    labelled = (cells | self._answers.fill(own, at) for (cells, at), own in batch)
                    data = self._format.write_rows(labelled, are_first=not done.num_rows)
                    results = [own for _, own in batch if not isinstance(own, DecisionError)]
                    output.append(data, len(batch), len(batch) - len(results))
                    bar.advance(task, len(batch))
                    self._drift.add(results)

    def _keep(self, source: Source, row: Row) -> tuple[Cells, str]:
        """The cells to copy, and the row's place. Parquet reads the input again at its end."""
        cells = {} if self._parquet else self._sources.align(source, row.cells)
        return cells, self._sources.locate(source, row)

    def _open_output(
        self, model: str, stdout: BinaryIO, overwrite: bool
    ) -> AbstractContextManager[Output]:
        version = self._request.get("prompt_version")
        if self._path is None:
            return nullcontext(Output(stdout, Checkpoint(job={}, prompt_version=version)))
        checkpoint = Checkpoint(job=self._describe_job(model), prompt_version=version)
        if self._parquet:
            return self._parquet.open(checkpoint, overwrite)
        return open_output(self._path, checkpoint, overwrite)

    def _describe_job(self, model: str) -> dict[str, str]:
        """A key that older checkpoints lack is empty by default, so that those still resume."""
        keys, reading = dict(self._request), self._sources.options
        keys.pop("prompt_version", None)
        examples, spec = keys.pop("examples", None), reading.context
        first, *others = self._sources.each[0].reader.paths.values()
        is_plain = not (others or first.keys or spec.template or spec.image_columns)
        return {
            "input": f"{self._sources.digest()} {reading.encoding}",
            "column": first.column if is_plain else json.dumps(astuple(spec)),
            "--format": reading.format or "",
            "--sheet": reading.sheet or "",
            "--limit": str(reading.limit or ""),
            "--quotes": "no" if reading.quotes is False else "",
            "--probabilities": "yes" if self._has_probabilities else "",
            "--escape-formulas": "" if self._escapes_formulas else "no",
            "schema": _digest(keys.pop("schema")),
            "profile": _digest(keys.pop("calibration", None)),
            "set of examples": _digest(examples) if examples else "",
            "adapter": keys.pop("model", ""),
            "set of options": json.dumps(keys, sort_keys=True),
            "model": model,
        }


def _check_apart(output: Path, sources: Sources) -> None:
    if output.exists() and any(map(output.samefile, sources.paths)):
        raise FileError(f"{output}: is the input; choose another name for the output")
    if output.parent.exists() and any(map(output.parent.samefile, sources.folders)):
        raise FileError(f"{output}: is in the input's folder, so it would become an input")


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()
