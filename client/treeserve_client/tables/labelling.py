"""A table in memory in, and the same table with each row's answers out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from treeserve_client.cutting import ContextOrError, Outcome
from treeserve_client.tables.cells import MissingColumnError
from treeserve_client.tables.columns import AnswerColumns
from treeserve_client.tables.libraries import open_frame
from treeserve_client.tables.row_context import ContextReader, ContextSpec
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.response import FieldDescription


def make_reader(spec: ContextSpec, columns: Sequence[str], folder: Path = Path()) -> ContextReader:
    """With errors that are worded for a caller in Python."""
    try:
        return ContextReader(spec, columns, folder)
    except InvalidRequestError as error:
        advice = ". Choose with column=" if isinstance(error, MissingColumnError) else ""
        raise InvalidRequestError(f"the table {error.message}{advice}") from None


class TableLabelling:
    """Making one checks the table, and needs no model. `begin` it before adding outcomes."""

    _columns: AnswerColumns

    def __init__(self, table: object, spec: ContextSpec, image_folder: Path = Path()) -> None:
        self.frame = open_frame(table)
        self._reader = make_reader(spec, self.frame.columns, image_folder)
        self._unread = self.frame.read_rows(self._reader.columns)
        self._rows: list[dict[str, Any]] = []

    def begin(
        self, task: Mapping[str, Any], fields: Sequence[FieldDescription], probabilities: bool
    ) -> Iterator[tuple[None, ContextOrError]]:
        """Gives the items for a `Batcher`."""
        self._columns = AnswerColumns(task, fields, self.frame.columns, probabilities=probabilities)
        return ((None, self._reader.read(cells)) for cells in self._unread)

    def add(self, batch: Iterable[tuple[None, Outcome]]) -> None:
        self._rows += (self._columns.fill(outcome) for _, outcome in batch)

    def finish(self) -> Any:
        return self.frame.with_columns(self._columns.gather(self._rows)).table
