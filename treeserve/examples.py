"""A labelled file as a request's examples."""

from collections.abc import Sequence

from decision import DecisionError
from decision.schema.field import Field
from treeserve.calibration.labels import as_value, read_labels
from treeserve.files.source import Source, blaming
from treeserve.files.table import FileError
from treewire.limits import MAX_EXAMPLES
from treewire.request import Example


def load_examples(source: Source, fields: Sequence[Field]) -> list[Example]:
    """Raises `FileError`. Every row needs a text and a label, as each was chosen to be shown."""
    by_name, examples = {field.name: field for field in fields}, []
    with blaming(source.path):
        if not 1 <= source.num_rows <= MAX_EXAMPLES:
            raise FileError(f"has {source.num_rows:,} rows; examples take 1 to {MAX_EXAMPLES:,}")
        rows = zip(source.read_texts(), read_labels(source.table, fields), strict=True)
        for (row, text), labels in rows:
            if isinstance(text, DecisionError):
                raise FileError(f"line {row.line}: {text.message}")
            if not labels.by_field:
                raise FileError(f"line {row.line}: has no label in a column of a field's name")
            decision = {n: as_value(by_name[n], label) for n, label in labels.by_field.items()}
            examples.append(Example(context=text, decision=decision))
    return examples
