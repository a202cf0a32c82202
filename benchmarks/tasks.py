"""Labelled tasks. One is a folder with `schema.json`, `train.csv` and `test.csv`."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.banking77 import intent_schema, load_messages
from decision.schema.field import Field
from decision.schema.parse import parse_schema
from treeserve.calibration.rows.labels import as_value, read_labels
from treeserve.files.source import Sources


class Row(NamedTuple):
    text: str
    truth: dict[str, Any]
    """By the name of a field."""


@dataclass(frozen=True)
class Task:
    name: str
    schema: dict[str, Any]
    train: list[Row]
    test: list[Row]
    children: dict[str, list[str]] | None = None
    """From `depends.json`: for each value of one field, the values of another that go with it."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        schema = json.loads((folder / "schema.json").read_text("utf-8"))
        train, test = (_read_rows(folder / f"{name}.csv", schema) for name in ("train", "test"))
        depends = folder / "depends.json"
        children = json.loads(depends.read_text("utf-8")) if depends.exists() else None
        return cls(folder.name, schema, train, test, children)

    @classmethod
    def load_banking77(cls, path: Path) -> Self:
        """Both parts come from its training file. Wordings were chosen on the first 500."""
        messages = load_messages(path)
        rows = [Row(message.text, {"intent": message.intent}) for message in messages]
        return cls("banking77", intent_schema(messages), rows[500:1500], rows[::-1][:500])

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return parse_schema(self.schema)

    def with_options_reversed(self) -> Self | None:
        def reverse(choices: dict | list) -> dict | list:
            return dict(reversed(choices.items())) if isinstance(choices, dict) else choices[::-1]

        listed = {name: spec for name, spec in self.schema.items() if "choices" in spec}
        changed = {name: s | {"choices": reverse(s["choices"])} for name, s in listed.items()}
        return replace(self, schema=self.schema | changed) if changed else None

    def with_dependence(self) -> Self | None:
        if not self.children:
            return None
        values = {value for own in self.children.values() for value in own}
        parent = next(f for f in self.fields if self.children.keys() <= set(f.keys))
        child = next(f for f in self.fields if f is not parent and values <= set(f.keys))
        notes = dict(zip(child.keys, child.notes, strict=False))
        choices = {
            key: {v: notes.get(v) or None for v in own} for key, own in self.children.items()
        }
        spec = self.schema[child.name] | {"depends_on": parent.name, "choices": choices}
        return replace(self, schema=self.schema | {child.name: spec})


def load_tasks(folder: Path) -> list[Task]:
    """The folder's own task, or those of the folders in it."""
    return [Task.load(path.parent) for path in sorted(folder.rglob("schema.json"))]


def _read_rows(path: Path, schema: dict[str, Any]) -> list[Row]:
    [source], fields = Sources([path]).each, parse_schema(schema)
    return [
        Row(
            str(source.read_context(row)),
            {f.name: as_value(f, labels.by_field[f.name]) for f in fields},
        )
        for row, labels in zip(source.read_rows(), read_labels(source, fields), strict=True)
    ]
