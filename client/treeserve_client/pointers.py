"""Annotations for the fields of a pydantic model whose values come from each text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import GetJsonSchemaHandler
from pydantic_core import CoreSchema

_NULL = {"type": "null"}


@dataclass(frozen=True)
class Span:
    """A piece of the text, as in `Annotated[str | None, Span()]`. A `list[str]` takes several."""

    pattern: str | None = None
    max_words: int | None = None
    source: str | None = None
    """The key of a record that it must come from."""

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        own = {key: value for key, value in asdict(self).items() if value is not None}
        return _replace_values(handler(schema), {"type": "span"} | own)


@dataclass(frozen=True)
class ChoicesFrom:
    """One of a record's own choices, as in `Annotated[str, ChoicesFrom("options")]`."""

    key: str

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return _replace_values(handler(schema), {"choices_from": self.key})


def _replace_values(usual: Mapping[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    """What pydantic made of the field's type says whether it is a list, or may be null."""
    options = usual.get("anyOf", [usual])
    if any(option.get("type") == "array" for option in options):
        return {"type": "array", "items": spec}
    return {"anyOf": [spec, _NULL]} if _NULL in options else spec
