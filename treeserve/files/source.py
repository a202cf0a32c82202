"""Files and tables that have been read through once, so that no mistake in them comes up late."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from treeserve.files.inputs import InputFile, open_inputs
from treeserve.files.memory import InputFrame
from treeserve.files.reading import open_table
from treeserve.files.snapshot import InputChangedError
from treeserve.files.table import Cells, FileError, ReadOptions, Row, Table
from treeserve_client.cutting import ContextOrError
from treeserve_client.tables.cells import ABSENT, MissingColumnError, is_same_name
from treeserve_client.tables.row_context import ContextReader
from treeserve_client.wire.errors import InvalidRequestError, quote


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputChangedError:
        raise
    except MissingColumnError as error:
        raise FileError(f"{path}: {error}. Choose with --column.") from None
    except (FileError, InvalidRequestError) as error:
        raise FileError(f"{path}: {error}") from None


@dataclass(frozen=True, eq=False)
class Source:
    file: InputFile | InputFrame
    table: Table
    reader: ContextReader
    num_rows: int
    """Within the limit."""

    @classmethod
    def open(cls, file: InputFile | InputFrame, options: ReadOptions) -> Self:
        with blaming(file.name):
            table = open_table(file, options) if isinstance(file, InputFile) else file.open(options)
            reader = ContextReader(options.context, table.columns, file.folder)
            num_rows, unseen = 0, reader.paths
            for row in islice(table.read_rows(), options.limit):
                num_rows += 1
                unseen = {name: p for name, p in unseen.items() if p.read(row.cells) is ABSENT}
            if num_rows and unseen:
                raise FileError(f"has nothing at {quote(next(iter(unseen)))} in any row")
        return cls(file, table, reader, num_rows)

    def read_rows(self) -> Iterator[Row]:
        return islice(self.table.read_rows(), self.num_rows)

    def read_context(self, row: Row) -> ContextOrError:
        if row.problem:
            return InvalidRequestError(f"the row {row.problem}")
        return self.reader.read(self.table.interpret(row.cells))


class Sources:
    """Files or tables as one table, which has the columns of them all."""

    def __init__(
        self, inputs: Sequence[Path | InputFrame], options: ReadOptions | None = None
    ) -> None:
        """A path may be a folder, or `-` for standard input. Raises `FileError`."""
        self.options = options = options or ReadOptions()
        self.each: list[Source] = []
        self.num_rows = 0
        self.folders = [own for own in inputs if isinstance(own, Path) and own.is_dir()]
        files: list[InputFile | InputFrame] = []
        for own in inputs:
            files += open_inputs(own, options.format) if isinstance(own, Path) else [own]
        self.paths = [file.location for file in files if isinstance(file, InputFile)]
        self._are_several = len(files) > 1
        self.name = files[0].name + (f" and {len(files) - 1:,} more" if files[1:] else "")
        for file in files:
            if (left := options.limit and options.limit - self.num_rows) != 0:
                self.each.append(Source.open(file, replace(options, limit=left)))
                self.num_rows += self.each[-1].num_rows
        self.columns: list[str] = []
        self._names = {source: self._add_columns(source.table.columns) for source in self.each}

    def read_rows(self) -> Iterator[tuple[Source, Row]]:
        return ((source, row) for source in self.each for row in source.read_rows())

    def align(self, source: Source, cells: Cells) -> Cells:
        """Under the names in `columns`."""
        names = self._names[source]
        return {names[name]: cell for name, cell in cells.items()}

    def locate(self, source: Source, row: Row) -> str:
        return row.place + (f" of {source.file.name}" if self._are_several else "")

    def digest(self) -> str:
        return " ".join(source.file.digest() for source in self.each)

    def _add_columns(self, own: list[str]) -> dict[str, str]:
        """Files may differ in a name's letter case. Its first spelling is kept."""
        known, names = set(self.columns), {name: name for name in own}
        free = [column for column in self.columns if column not in names]
        for name in (name for name in own if name not in known):
            if alike := [column for column in free if is_same_name(column, name)]:
                names[name] = alike[0]
                free.remove(alike[0])
            else:
                self.columns.append(name)
        return names
