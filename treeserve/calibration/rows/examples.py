"""A labelled file or table as a task's examples."""

from collections.abc import Sequence
from dataclasses import replace

from decision.schema.field import Field
from treeserve.calibration.rows.labels import as_value, read_labels
from treeserve.calibration.rows.opening import open_sources
from treeserve.files.source import blaming
from treeserve.files.table import FileError, ReadOptions
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.limits import MAX_EXAMPLES
from treeserve_client.wire.request import Example

_NO_IMAGES = "an example cannot have an image"


def load_examples(table: object, options: ReadOptions, fields: Sequence[Field]) -> list[Example]:
    """Raises `FileError`. Every row needs a text and a label, as each was chosen to be shown."""
    if options.context.image_columns:
        raise FileError(f"{_NO_IMAGES}; leave out --examples or --image-column")
    by_name, examples = {field.name: field for field in fields}, []
    # The table of examples has a suffix of its own, and no limit.
    reading = replace(options, format=None, limit=None)
    source, *others = open_sources(table, reading, [*by_name], "the table of examples").each
    if others:
        raise FileError(f"{table}: is a folder, but examples come from one file")
    with blaming(source.file.name):
        if not 1 <= source.num_rows <= MAX_EXAMPLES:
            raise FileError(f"has {source.num_rows:,} rows; examples take 1 to {MAX_EXAMPLES:,}")
        for row, labels in zip(source.read_rows(), read_labels(source, fields), strict=True):
            if isinstance(text := source.read_context(row), DecisionError):
                raise FileError(f"{row.place}: {text.message}")
            if not isinstance(text, str):
                raise FileError(f"{row.place}: {_NO_IMAGES}")
            if not labels.by_field:
                raise FileError(f"{row.place}: has no label in a column of a field's name")
            decision = {n: as_value(by_name[n], label) for n, label in labels.by_field.items()}
            examples.append(Example(context=text, decision=decision))
    return examples
