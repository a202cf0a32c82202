"""What the schema says of each value, as rows to learn from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from decision.schema.field import Field


class Names(NamedTuple):
    """Of one variable."""

    vectors: np.ndarray
    labels: np.ndarray


def list_name_texts(fields: Sequence[Field]) -> list[str]:
    return list({text: None for field in fields for text, _ in _describe(field)})


def arrange_names(field: Field, vectors: Mapping[str, np.ndarray], width: int) -> list[Names]:
    """For each of the field's variables. One label of a list is false of the others' names."""
    pairs = _describe(field)
    rows = np.array([vectors[text] for text, _ in pairs]).reshape(len(pairs), width)
    indices = np.array([index for _, index in pairs], int)
    if field.label_counts:
        return [Names(rows, (indices != n).astype(int)) for n in range(len(field.values))]
    return [Names(rows, indices)]


def _describe(field: Field) -> list[tuple[str, int]]:
    """Texts, each with the index of its value. A bare number or null describes nothing."""
    pairs = [(note, index) for index, note in enumerate(field.notes)]
    pairs += [(_spell(value), n) for n, value in enumerate(field.values) if isinstance(value, str)]
    if field.is_boolean:
        texts = field.description or field.question, _spell(field.name)
        pairs += [(text, field.find(True)) for text in texts]
    return [(text, index) for text, index in pairs if text.strip()]


def _spell(name: str) -> str:
    return name.replace("_", " ")
