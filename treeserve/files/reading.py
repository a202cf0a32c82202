"""Opens a file as its format says."""

from collections.abc import Iterator

from treeserve.files.delimited import open_delimited
from treeserve.files.inputs import InputFile
from treeserve.files.json_rows import open_json
from treeserve.files.table import FileError, ReadOptions, Row, Table
from treeserve_client.tables.row_context import DEFAULT_COLUMN


def open_table(file: InputFile, options: ReadOptions) -> Table:
    """Raises `FileError` or `InvalidRequestError`, as reading its rows may."""
    match file.format.kind:
        case "parquet":
            from treeserve.files.parquet import open_parquet  # pyarrow is slow to import

            return open_parquet(file)
        case "xlsx":
            from treeserve.files.workbook import open_workbook  # and so is openpyxl

            return open_workbook(file, options)
        case "json" | "jsonl":
            return open_json(file, options)
        # Excel saves its tab-separated "Text" as .txt, so one with named columns is a table.
        case "txt" if not (options.context.text_names or options.context.image_columns):
            return _open_texts(file, options)
    return open_delimited(file, options)


def _open_texts(file: InputFile, options: ReadOptions) -> Table:
    def read_rows() -> Iterator[Row]:
        for number, line in enumerate(file.read_lines(options.encoding), 1):
            if number == 1 and "\t" in line.strip():
                raise FileError(
                    "begins with a tab in its line, as a table does. Choose with --column."
                )
            if line.strip():
                yield Row({DEFAULT_COLUMN: line.rstrip("\r\n")}, number)

    return Table(read_rows, [DEFAULT_COLUMN], ",")
