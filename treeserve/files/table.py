"""What every input format is read into."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from treeserve_client.tables.row_context import ContextSpec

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
    """All different. A row's cells are under these names."""
    separator: str | None
    """To write it with. None if its cells may be nested, and so need JSON."""
    respell: Callable[[Cells], Cells] = lambda cells: cells
    """From the cells as they were written, to what they would be in any other format."""
    arrow: ArrowData | None = None
    """The same rows, if the file declares their types."""
    header: Sequence[str] = ()
    """Each column's name as it was written, in a format that lets names repeat."""
    num_subheaders: int = 0
    """Of the rows below CSV's header that describe its columns, and so are left out."""

    def interpret(self, cells: Cells) -> Cells:
        """The cells that a context is made of."""
        return self.gather(self.respell(cells))

    def gather(self, cells: Cells) -> Cells:
        """Under a name that the header repeats, the list of its cells that are not empty."""
        lists = {
            first: [cells[own] for own in columns if not _is_empty(cells.get(own))]
            for first, columns in self.repeats.items()
        }
        return cells | lists if lists else cells

    @cached_property
    def repeats(self) -> dict[str, list[str]]:
        """The columns that share a name, by the first of them."""
        by_name = defaultdict(list)
        for name, column in zip(self.header, self.columns, strict=False):
            by_name[name.strip()].append(column)
        return {own[0]: own for name, own in by_name.items() if name and len(own) > 1}


def _is_empty(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None
