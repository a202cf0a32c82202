"""`treeserve decide`: a table in, and the same table with each row's answers out."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from decision import DecisionError, DecisionRequest, InvalidRequestError
from decision.request import parse_json
from decision.schema import parse_schema
from treeserve.backend import Backend
from treeserve.batches import Batcher, Outcome, Text
from treeserve.files.output import Checkpoint, Output, open_output
from treeserve.files.reading import JSON_SUFFIXES, open_table
from treeserve.files.table import FileError, Row, Table, is_same_name
from treeserve.files.writing import RowFormat

_ERROR = "error"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileError, InvalidRequestError) as error:
        raise FileError(f"{path}: {error}") from None


def read_request(schema_path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """All but its contexts, checked as far as it can be without a model."""
    with blaming(schema_path):
        schema = parse_json(schema_path.read_bytes(), "the schema")
        request = options | {"schema": schema, "on_error": "item"}
        parse_schema(DecisionRequest.from_data(request | {"contexts": [""]}).schema_)
    return request


@dataclass(frozen=True)
class Source:
    """An input file that has been read through once, so that no mistake in it comes up late."""

    path: Path
    table: Table
    num_rows: int
    encoding: str

    @classmethod
    def open(cls, path: Path, column: str | None, encoding: str) -> "Source":
        with blaming(path):
            table = open_table(path, column, encoding)
            return cls(path, table, sum(1 for _ in table.read_rows()), encoding)

    def read_texts(self) -> Iterator[tuple[Row, Text]]:
        for row in self.table.read_rows():
            text = row.cells.get(self.table.text_column)
            if row.problem:
                yield row, InvalidRequestError(f"the row {row.problem}")
            elif not isinstance(text, str | None):
                yield row, InvalidRequestError("the text is not a string")
            elif not (text and text.strip()):
                yield row, InvalidRequestError("the text is empty")
            else:
                # A file saved on Windows is to get the same labels.
                yield row, text.replace("\r\n", "\n")


class Labelling:
    def __init__(self, request: dict[str, Any], source: Source, output_path: Path | None) -> None:
        if output_path and output_path.exists() and output_path.samefile(source.path):
            raise FileError(f"{output_path}: is the input; choose another name for the output")
        self._request, self._source, self._output_path = request, source, output_path
        self._names = _name_columns(source.table.columns, request["schema"])
        with source.path.open("rb") as file:
            self._digest = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            is_plain = file.read(3) != codecs.BOM_UTF8 and source.encoding == "utf-8"
        self._format = RowFormat(
            [*source.table.columns, *self._names.values()],
            _choose_separator(source.table, output_path),
            has_byte_order_mark=not is_plain,
        )

    async def run(self, backend: Backend, stdout: BinaryIO, overwrite: bool) -> Checkpoint:
        with self._open_output(await backend.find_model(), stdout, overwrite) as output:
            done = output.checkpoint
            await backend.start()
            if not done.num_bytes:
                output.append(self._format.write_header())
            request = self._request | {"top_probabilities": 0}
            batcher = Batcher(lambda texts: backend.decide(request | {"contexts": texts}))
            remaining = islice(self._source.read_texts(), done.num_rows, None)
            with _show_progress(is_wanted=not (output.file is stdout and stdout.isatty())) as bar:
                task = bar.add_task(
                    "Labelling", total=self._source.num_rows, completed=done.num_rows
                )
                async with aclosing(batcher.run(remaining)) as batches:
                    async for batch in batches:
                        data = self._format.write_rows(self._label(*pair) for pair in batch)
                        num_failed = sum(isinstance(o, DecisionError) for _, o in batch)
                        output.append(data, len(batch), num_failed)
                        bar.advance(task, len(batch))
        return done

    def _open_output(
        self, model: str, stdout: BinaryIO, overwrite: bool
    ) -> AbstractContextManager[Output]:
        if self._output_path is None:
            return nullcontext(Output(stdout, Checkpoint(job={})))
        options = {key: value for key, value in self._request.items() if key != "schema"}
        job = {
            "input": f"{self._digest} {self._source.encoding}",
            "column": self._source.table.text_column,
            "schema": hashlib.sha256(json.dumps(self._request["schema"]).encode()).hexdigest(),
            "set of options": json.dumps(options, sort_keys=True),
            "model": model,
        }
        return open_output(self._output_path, job, overwrite)

    def _label(self, row: Row, outcome: Outcome) -> dict[str, Any]:
        if isinstance(outcome, DecisionError):
            return row.cells | {self._names[None, _ERROR]: f"line {row.line}: {outcome.message}"}
        cells = dict(row.cells)
        for name, field in outcome.fields.items():
            cells[self._names[name, "value"]] = field.value
            cells[self._names[name, "probability"]] = round(field.probability, 4)
        return cells


def _name_columns(taken: list[str], schema: dict[str, Any]) -> dict[tuple[str | None, str], str]:
    """Of the added columns, by field and part. The input's own keep their names."""
    wanted: dict[tuple[str | None, str], str] = {}
    for field in parse_schema(schema):
        wanted[field.name, "value"] = field.name
        wanted[field.name, "probability"] = f"{field.name}_probability"
    names: dict[tuple[str | None, str], str] = {}
    for key, name in (wanted | {(None, _ERROR): _ERROR}).items():
        while any(is_same_name(name, other) for other in [*taken, *names.values()]):
            name = f"predicted_{name}"
        names[key] = name
    return names


def _choose_separator(table: Table, output_path: Path | None) -> str | None:
    suffix = output_path.suffix.lower() if output_path else ""
    if suffix in JSON_SUFFIXES:
        return None
    if suffix == ".csv":
        return table.separator if table.separator in (",", ";") else ","
    if suffix == ".tsv":
        return "\t"
    if suffix in ("", ".txt"):
        return table.separator
    raise FileError(f"{output_path}: the output must be .csv, .tsv or .jsonl")


def _show_progress(is_wanted: bool) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, disable=not is_wanted, redirect_stdout=False)
