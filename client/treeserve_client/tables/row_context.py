"""From a row's cells to its context."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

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

    def __post_init__(self) -> None:
        if self.template is None:
            return
        if self.columns:
            raise InvalidRequestError("a template names its own columns; give one or the other")
        if any(mark[0] in "{}" for mark in _BRACES.finditer(self.template)):
            raise InvalidRequestError("the template has a brace without a name; write {{ or }}")
        if not self.text_names:
            raise InvalidRequestError("the template names no column; write one as {name}")

    @property
    def text_names(self) -> list[str]:
        names = _BRACES.findall(self.template) if self.template else self.columns
        return [name for name in dict.fromkeys(names) if name]

    @property
    def names(self) -> list[str]:
        """All that a table must have."""
        return [*self.text_names, *self.image_columns] or [DEFAULT_COLUMN]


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
        names = [*self._text_names, *spec.image_columns]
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
        text = self._write(
            {name: read_cell(self.paths[name].read(cells)) for name in self._text_names}
        )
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
        [value] = [values] if len(values) > 1 else values.values()
        if isinstance(value, dict):
            return write_record({key: _respell(own) for key, own in value.items()})
        if not is_chat_or_parts(value):
            return _unify_lines(write_value(value))
        first, *others = read_context(value)
        return first if isinstance(first, str) and not others else list(value)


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
