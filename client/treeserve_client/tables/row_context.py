"""From a row's cells to its context."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from treeserve_client.cutting import ContextOrError
from treeserve_client.tables.cells import CellPath, is_same_name, read_cell
from treeserve_client.tables.row_images import list_images, load_image
from treeserve_client.wire.contexts import (
    Context,
    ContextError,
    is_blank_value,
    read_context,
    write_record,
    write_value,
)
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.limits import MAX_IMAGES

DEFAULT_COLUMN = "text"

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{3}|\.\d{6})?(Z|[+-]\d\d:\d\d)?")


@dataclass(frozen=True)
class ContextSpec:
    """What a row's context is made of. Any name may be a dotted path into a column."""

    columns: Sequence[str] = ()
    """One is the context itself. Several make a record."""
    template: str | None = None
    """A text with columns' names in braces."""
    image_columns: Sequence[str] = ()
    image_root: Path | None = None
    """The folder that every image must be in. By default, the one that their paths start from."""
    choice_columns: Sequence[str] = ()
    """Those that hold each row's own choices."""
    is_verbatim: bool = False
    """Answers point into the context, so it keeps each cell as it is, and a record its keys."""
    is_record: bool = False
    """Even with one column."""

    def __post_init__(self) -> None:
        if self.template is None:
            return
        if self.columns:
            raise InvalidRequestError("a template names its own columns; give one or the other")
        if any(mark[0] in "{}" for mark in _BRACES.finditer(self.template)):
            raise InvalidRequestError("the template has a brace without a name; write {{ or }}")
        if not self.text_names:
            raise InvalidRequestError("the template names no column; write one as {name}")

    def for_task(self, task: Mapping[str, Any]) -> Self:
        """With the columns that the schema names. Of those, a span's `source` is the default."""
        specs = list(_find_pointers(task["schema"]))
        choices = [spec["choices_from"] for spec in specs if spec.get("type") != "span"]
        sources = [spec["source"] for spec in specs if isinstance(spec.get("source"), str)]
        return replace(
            self,
            columns=self.columns or ([] if self.template else [*dict.fromkeys(sources)]),
            choice_columns=[*dict.fromkeys(choices)],
            is_verbatim=bool(specs or task.get("evidence") or task.get("chunk_tokens")),
            is_record=bool(choices or sources),
        )

    @property
    def text_names(self) -> list[str]:
        names = _BRACES.findall(self.template) if self.template else self.columns
        return [name for name in dict.fromkeys(names) if name and name not in self.choice_columns]

    @property
    def names(self) -> list[str]:
        """All that a table must have."""
        return [
            *([*self.text_names, *self.image_columns] or [DEFAULT_COLUMN]),
            *self.choice_columns,
        ]


class ContextReader:
    """For a table with these `columns`. Raises `InvalidRequestError` if it lacks one.

    Images' paths start from `folder`.
    """

    def __init__(self, spec: ContextSpec, columns: Sequence[str], folder: Path = Path()) -> None:
        self._spec, self._folder, self._text_names = spec, folder, spec.text_names
        others = [column for column in columns if column not in spec.image_columns]
        has_default = any(is_same_name(DEFAULT_COLUMN, column) for column in others)
        if not self._text_names and (has_default or not spec.image_columns):
            self._text_names = [DEFAULT_COLUMN]
        names = [*self._text_names, *spec.image_columns, *spec.choice_columns]
        self.paths = {name: CellPath.find(columns, name) for name in names}
        self.columns = list(dict.fromkeys(path.column for path in self.paths.values()))
        """Those that it reads, as the table spells them."""

    def read(self, cells: Mapping[str, Any]) -> ContextOrError:
        """A text, unless the row has an image. An error is the row's own."""
        try:
            return self._read(cells)
        except InvalidRequestError as error:
            return error
        except ContextError as error:
            return InvalidRequestError(f"the text {error}")

    def _read(self, cells: Mapping[str, Any]) -> Context:
        def read_all(names: Sequence[str]) -> dict[str, Any]:
            return {name: read_cell(self.paths[name].read(cells)) for name in names}

        text = self._write(read_all(self._text_names))
        if text and self._spec.choice_columns:
            record = text if isinstance(text, dict) else {DEFAULT_COLUMN: text}
            text = record | read_all(self._spec.choice_columns)
        images = [
            image
            for name in self._spec.image_columns
            for image in list_images(self.paths[name].read(cells))
        ]
        if len(images) > MAX_IMAGES:
            raise InvalidRequestError(
                f"the row has {len(images)} images; the limit is {MAX_IMAGES}"
            )
        if not (text or images):
            problem = (
                "row has no image and no text" if self._spec.image_columns else "text is empty"
            )
            raise InvalidRequestError(f"the {problem}")
        if not images:
            return text
        if isinstance(text, dict):
            raise ContextError("is a record that answers point into, so it takes no image column")
        if not isinstance(text, str):
            raise ContextError("has images of its own, so it takes no image column")
        root = self._spec.image_root or self._folder
        parts = [load_image(image, self._folder, root) for image in images]
        return [*parts, {"type": "text", "text": text}] if text else parts

    def _write(self, values: dict[str, Any]) -> Context:
        """Empty if every cell is."""
        if is_blank_value(values):
            return ""
        if template := self._spec.template:

            def fill(mark: re.Match[str]) -> str:
                return write_value(_respell(values[mark[1]])) if mark[1] else mark[0][0]

            return _unify_lines(_BRACES.sub(fill, template))
        is_verbatim = self._spec.is_verbatim
        [value] = [values] if len(values) > 1 or self._spec.is_record else values.values()
        if isinstance(value, dict):
            return (
                value if is_verbatim else write_record({k: _respell(v) for k, v in value.items()})
            )
        if not is_chat_or_parts(value):
            return write_value(value) if is_verbatim else _unify_lines(write_value(value))
        first, *others = read_context(value)
        return first if isinstance(first, str) and not (others or is_verbatim) else list(value)


def _find_pointers(schema: object) -> Iterator[Mapping[str, Any]]:
    """The specs of spans and of `choices_from`, at any depth."""
    pending = [schema]
    while pending:
        if isinstance(spec := pending.pop(), list):
            pending += spec
        elif isinstance(spec, Mapping):
            if spec.get("type") == "span" or isinstance(spec.get("choices_from"), str):
                yield spec
            pending += (
                own for key, own in reversed([*spec.items()]) if key not in ("choices", "enum")
            )


def is_chat_or_parts(value: Any) -> bool:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        return False
    is_chat = any(entry.keys() >= {"role", "content"} for entry in value)
    return is_chat or all(entry.get("type") in ("text", "image_url") for entry in value)


def _respell(value: Any) -> Any:
    """CSV and JSON have no type for a time, and each writer spells one in its own way."""
    if isinstance(value, str) and _TIMESTAMP.fullmatch(value):
        with suppress(ValueError):
            return read_cell(datetime.fromisoformat(value))
    return value


def _unify_lines(text: str) -> str:
    """A file saved on Windows is to get the same labels."""
    return text.replace("\r\n", "\n")
