import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from decision import InvalidRequestError
from treeserve.files.reading import open_table
from treeserve.files.table import FileError, Row, Table
from treeserve_client.batches import ContextOrError


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (FileError, InvalidRequestError) as error:
        raise FileError(f"{path}: {error}") from None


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

    def read_texts(self) -> Iterator[tuple[Row, ContextOrError]]:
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

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
