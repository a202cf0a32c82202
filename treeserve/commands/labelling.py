"""`treeserve decide`: a table in, and the same table with each row's answers out."""

import json
import os
from collections.abc import Generator
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from decision.calibration.compatibility import digest_json
from decision.schema.parse import read_fields
from tokentree.log import warn
from treeserve.calibration.drift import DriftMonitor
from treeserve.files.checkpoint import Checkpoint
from treeserve.files.formats import FileFormat
from treeserve.files.output import Output, OutputFile
from treeserve.files.source import Source, Sources
from treeserve.files.table import Cells, FileError, Row
from treeserve.files.writing import RowFormat, measure_cells
from treeserve_client.batches import Batcher
from treeserve_client.client import Client
from treeserve_client.cutting import Outcome
from treeserve_client.progress import Progress, report_progress
from treeserve_client.tables.columns import AnswerColumns, ask_for_columns
from treeserve_client.wire.errors import (
    DeadlineError,
    DecisionError,
    OverloadedError,
    UnavailableError,
)
from treeserve_client.wire.request import Task

_Batches: TypeAlias = Generator[list[tuple[tuple[Cells, str], Outcome]]]


class Labelling:
    _file: OutputFile | None
    """None for standard output."""

    def __init__(
        self,
        task: dict[str, Any],
        sources: Sources,
        output_path: Path | None,
        *,
        probabilities: bool = False,
        escapes_formulas: bool = True,
    ) -> None:
        self._task, self._sources, self._path = task, sources, output_path
        self._has_probabilities, self._escapes_formulas = probabilities, escapes_formulas
        self._is_parquet = False
        if output_path:
            _check_resumable(output_path)
            _check_apart(output_path, sources)
            self._is_parquet = FileFormat.of(output_path.name) == FileFormat("parquet")
        parsed = Task.from_data(task)
        self._fields = [field.describe() for field in read_fields(parsed)]
        self._drift = DriftMonitor(parsed)
        self._lay_out(marks_truncation=True)

    def run(self, client: Client, stdout: BinaryIO, overwrite: bool) -> Checkpoint:
        task = ask_for_columns(self._task, self._has_probabilities)
        job = self._describe_job(client.call(client.backend.list_models)[0]) if self._file else {}
        if model := self._find_other_model(client, job):
            job["model"] = task["model"] = model
        fresh = Checkpoint(job=job, prompt_version=self._task.get("prompt_version"))
        # Before any wait for the model, as most refusals need none.
        begun = self._file.find_checkpoint(fresh, overwrite) if self._file else fresh
        if begun.version == 1 and any(map(_was_read_otherwise, self._sources.each)):
            warn(f"{self._path}: beginning anew, as this release reads its input differently")
            begun, overwrite = fresh, True
        elif begun.version == 1:
            self._lay_out(marks_truncation=False)
        batcher = client.make_batcher(task | {"prompt_version": begun.prompt_version}, warn)
        description = client.call(batcher.pin)
        fresh.weights, fresh.prompt_version = description.weights, description.prompt_version

        to_stdout = nullcontext(Output(stdout, fresh))
        with self._file.open(fresh, overwrite) if self._file else to_stdout as output:
            done = output.checkpoint
            if not done.num_bytes:
                output.append(self._format.write_header())
            batcher.weights = done.weights  # so that the checkpoint has each model that answers
            batches = self._answer_rest(client, batcher, done.num_rows)
            is_in_the_way = not self._file and stdout.isatty()
            try:
                self._label_rest(batches, output, False if is_in_the_way else None)
            except (UnavailableError, OverloadedError, DeadlineError) as error:
                advice = ". The same command resumes." if self._file and done.num_rows else ""
                raise UnavailableError(error.message + advice) from None
            output.end(self._format.write_footer())
        if warning := self._drift.write_warning():
            warn(f"{self._sources.name}: {warning}")
        return done

    def _find_other_model(self, client: Client, job: dict[str, str]) -> str | None:
        """The one that began this job, if the client can run it in place of its own."""
        model = self._file.find_model(job) if self._file else None
        return model if model and client.backend.can_choose(model) else None

    def _lay_out(self, *, marks_truncation: bool) -> None:
        """A job keeps the columns that it began with."""
        sources, path = self._sources, self._path
        task = self._task if marks_truncation else self._task | {"truncate": None}
        self._answers = answers = AnswerColumns(
            task, self._fields, sources.columns, probabilities=self._has_probabilities
        )
        if path and self._is_parquet:
            from treeserve.files.parquet_output import ParquetOutput  # pyarrow is slow to import

            self._file = ParquetOutput(path, sources, answers)
            self._format = RowFormat(answers.names)
        else:
            self._file = OutputFile(path) if path else None
            columns = [*sources.columns, *answers.names]
            self._format = RowFormat.like(sources, columns, path, self._escapes_formulas)

    def _label_rest(self, batches: _Batches, output: Output, progress: Progress) -> None:
        done, total = output.checkpoint, self._sources.num_rows
        with closing(batches), report_progress(progress, total, None, done.num_rows) as advance:
            for batch in batches:
                labelled = (cells | self._answers.fill(own, at) for (cells, at), own in batch)
                data = self._format.write_rows(labelled, are_first=not done.num_rows)
                results = [own for _, own in batch if not isinstance(own, DecisionError)]
                output.append(data, len(batch), len(batch) - len(results))
                advance(len(batch))
                self._drift.add(results)

    def _answer_rest(self, client: Client, batcher: Batcher, num_done: int) -> _Batches:
        rows = islice(self._sources.read_rows(), num_done, None)
        items = ((self._keep(source, row), source.read_context(row)) for source, row in rows)
        return batcher.run_blocking(items, client.portal, lambda kept: measure_cells(kept[0]))

    def _keep(self, source: Source, row: Row) -> tuple[Cells, str]:
        """The cells to copy, and the row's place. Parquet reads the input again at its end."""
        cells = {} if self._is_parquet else self._sources.align(source, row.cells)
        return cells, self._sources.locate(source, row)

    def _describe_job(self, model: str) -> dict[str, str]:
        """A key that older checkpoints lack is empty by default, so that those still resume."""
        keys, reading = dict(self._task), self._sources.options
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
            "schema": digest_json(keys.pop("schema")),
            "profile": digest_json(keys.pop("calibration", None)),
            "set of examples": digest_json(examples) if examples else "",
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
