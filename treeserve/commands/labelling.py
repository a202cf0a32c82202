"""`treeserve decide`: a table in, and the same table with each row's answers out."""

import hashlib
import json
import os
from contextlib import aclosing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from treeserve.backend import Backend
from treeserve.calibration.drift import DriftMonitor
from treeserve.files.checkpoint import Checkpoint
from treeserve.files.formats import FileFormat
from treeserve.files.output import Output, OutputFile
from treeserve.files.source import Source, Sources
from treeserve.files.table import Cells, FileError, Row
from treeserve.files.writing import RowFormat, measure_cells
from treeserve.terminal import show_progress, warn
from treeserve_client.batches import Batcher
from treeserve_client.identity import pin_weights
from treeserve_client.tables.columns import AnswerColumns
from treeserve_client.wire.contexts import Context
from treeserve_client.wire.errors import (
    DeadlineError,
    DecisionError,
    OverloadedError,
    UnavailableError,
)
from treeserve_client.wire.request import DecisionRequest
from treeserve_client.wire.response import DecisionResponse


class Labelling:
    _file: OutputFile | None
    """None for standard output."""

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
        self._is_parquet = False
        if output_path:
            _check_resumable(output_path)
            _check_apart(output_path, sources)
            self._is_parquet = FileFormat.of(output_path.name) == FileFormat("parquet")
        self._lay_out(marks_truncation=True)
        parsed = DecisionRequest.from_data(request | {"contexts": [""]})
        self._may_spare_target = parsed.first_role == "embedder"
        self._drift = DriftMonitor(parsed)

    async def run(self, backend: Backend, stdout: BinaryIO, overwrite: bool) -> Checkpoint:
        job = self._describe_job(await backend.find_name()) if self._file else {}
        fresh = Checkpoint(job=job, prompt_version=self._request.get("prompt_version"))
        # Before any wait for the model, as most refusals need none.
        begun = self._file.find_checkpoint(fresh, overwrite) if self._file else fresh
        if begun.version == 1 and any(map(_was_read_otherwise, self._sources.each)):
            warn(f"{self._path}: beginning anew, as this release reads its input differently")
            begun, overwrite = fresh, True
        elif begun.version == 1:
            self._lay_out(marks_truncation=False)
        if not self._may_spare_target:
            await backend.start()
        # An empty text costs no pass. Yet the request is checked, and its models are named.
        probe = {"contexts": [""], "prompt_version": begun.prompt_version}
        fresh.weights = (await backend.decide(self._request | probe)).weights

        to_stdout = nullcontext(Output(stdout, fresh))
        with self._file.open(fresh, overwrite) if self._file else to_stdout as output:
            done = output.checkpoint
            if not done.num_bytes:
                output.append(self._format.write_header())
            try:
                await self._label_rest(backend, output, bool(self._file) or not stdout.isatty())
            except (UnavailableError, OverloadedError, DeadlineError) as error:
                advice = ". The same command resumes." if self._file and done.num_rows else ""
                raise UnavailableError(error.message + advice) from None
            output.end(self._format.write_footer())
        if warning := self._drift.write_warning():
            warn(f"{self._sources.name}: {warning}")
        return done

    def _lay_out(self, *, marks_truncation: bool) -> None:
        """A job keeps the columns that it began with."""
        sources, path = self._sources, self._path
        request = self._request if marks_truncation else self._request | {"truncate": None}
        answers = AnswerColumns(request, sources.columns, probabilities=self._has_probabilities)
        self._answers = answers
        if path and self._is_parquet:
            from treeserve.files.parquet_output import ParquetOutput  # pyarrow is slow to import

            self._file = ParquetOutput(path, sources, answers)
            self._format = RowFormat(answers.names)
        else:
            self._file = OutputFile(path) if path else None
            columns = [*sources.columns, *answers.names]
            self._format = RowFormat.like(sources, columns, path, self._escapes_formulas)

    async def _label_rest(self, backend: Backend, output: Output, shows_progress: bool) -> None:
        request, done = self._request | self._answers.request_keys, output.checkpoint

        async def send(contexts: list[Context]) -> DecisionResponse:
            keys = {"contexts": contexts, "prompt_version": done.prompt_version}
            response = await backend.decide(request | keys)
            pin_weights(done.weights, response.weights)
            done.prompt_version = response.prompt_version
            return response

        rows = islice(self._sources.read_rows(), done.num_rows, None)
        items = ((self._keep(source, row), source.read_context(row)) for source, row in rows)
        with show_progress(shows_progress) as bar:
            task = bar.add_task("Labelling", total=self._sources.num_rows, completed=done.num_rows)
            batches = Batcher(send, warn).run(items, measure=lambda kept: measure_cells(kept[0]))
            async with aclosing(batches):
                async for batch in batches:
                    labelled = (cells | self._answers.fill(own, at) for (cells, at), own in batch)
                    data = self._format.write_rows(labelled, are_first=not done.num_rows)
                    results = [own for _, own in batch if not isinstance(own, DecisionError)]
                    output.append(data, len(batch), len(batch) - len(results))
                    bar.advance(task, len(batch))
                    self._drift.add(results)

    def _keep(self, source: Source, row: Row) -> tuple[Cells, str]:
        """The cells to copy, and the row's place. Parquet reads the input again at its end."""
        cells = {} if self._is_parquet else self._sources.align(source, row.cells)
        return cells, self._sources.locate(source, row)

    def _describe_job(self, model: str) -> dict[str, str]:
        """A key that older checkpoints lack is empty by default, so that those still resume."""
        keys, reading = dict(self._request), self._sources.options
        keys.pop("prompt_version", None)
        examples, spec = keys.pop("examples", None), reading.context
        first, *others = self._sources.each[0].reader.paths.values()
        is_plain = not (others or first.keys or spec.template or spec.image_columns)
        whole_spec = [spec.columns, spec.template, spec.image_columns]
        return {
            "input": f"{self._sources.digest()} {reading.encoding}",
            "column": first.column if is_plain else json.dumps(whole_spec),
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


def _check_resumable(output: Path) -> None:
    """Even where /dev/stdout leads to a file, it stands for standard error during a run."""
    if output.exists() and (not output.is_file() or os.path.samestat(output.stat(), os.fstat(1))):
        raise FileError(f"{output}: is a stream. Leave out -o, and the rows go to standard output.")


def _check_apart(output: Path, sources: Sources) -> None:
    if output.exists() and any(map(output.samefile, sources.paths)):
        raise FileError(f"{output}: is the input; choose another name for the output")
    if output.parent.exists() and any(map(output.parent.samefile, sources.folders)):
        raise FileError(f"{output}: is in the input's folder, so it would become an input")


def _was_read_otherwise(source: Source) -> bool:
    """Version 1 jobs lost a sheet's error rows and JSON's repeated columns, and kept subheaders."""
    kind, header = source.file.format.kind, source.table.header
    lost_columns = kind == "json" and len(set(header)) < len(header)
    return kind == "xlsx" or lost_columns or source.table.num_subheaders > 0


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()
