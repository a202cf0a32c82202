"""What every input format is read into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from treeserve.row_context import ContextSpec

if TYPE_CHECKING:
    import pyarrow as pa

Cells: TypeAlias = dict[str, Any]


class FileError(Exception):
    """Its message is one line, for the user."""


@dataclass(frozen=True)
class ReadOptions:
    context: ContextSpec = field(default_factory=ContextSpec)
    encoding: str = "utf-8"
    format: str | None = None
    """In place of a file's suffix."""
    sheet: str | None = None
    quotes: bool | None = None
    """Whether quotes enclose cells. None leaves it to the file."""
    limit: int | None = None

    @property
    def key_column(self) -> str:
        """A header is known by having this name."""
        return self.context.names[0]


class Row(NamedTuple):
    cells: Cells
    number: int
    problem: str | None = None
    """Why its cells cannot be trusted."""
    unit: Literal["line", "row"] = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"


class ArrowData(NamedTuple):
    schema: "pa.Schema"
    read_batches: Callable[[], Iterator["pa.RecordBatch"]]


@dataclass(frozen=True)
class Table:
    read_rows: Callable[[], Iterator[Row]]
    """From the start, each time. Empty rows of text files and sheets are left out."""
    columns: list[str]
    separator: str | None
    """To write it with. None if its cells may be nested, and so need JSON."""
    interpret: Callable[[Cells], Cells] = lambda cells: cells
    """From the cells as they were written, to the cells that a context is made of."""
    arrow: ArrowData | None = None
    """The same rows, if the file declares their types."""
