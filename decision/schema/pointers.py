"""Fields whose values come from each context: spans, a row's own choices, and shortlists.

Failures are `ValueError`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import pydantic
import regex

from decision.schema.dialects import Spec
from decision.schema.field import Field, RowChoices, Shortlist, SpanSpec, find_root, list_cases
from treeserve_client.wire.json_input import Integer
from treeserve_client.wire.limits import MAX_PATTERN_LENGTH, MAX_SPAN_WORDS, MAX_VALUES

VERSIONS_WITHOUT_POINTERS = 1, 2, 3
"""Of the prompt."""
# A field with more would fill most models' windows.
_MAX_LISTED_VALUES = 512
DEFAULT_SHORTLIST = 12
# The library writes out a counted repeat as it compiles, so nested ones multiply.
_MAX_REPEATS = 10_000


class _PointerKeys(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    description: str | None = None
    question: str = ""
    combine: Literal["best"] = "best"


class _SpanKeys(_PointerKeys):
    type: Literal["span"]
    pattern: str | None = pydantic.Field(None, min_length=1, max_length=MAX_PATTERN_LENGTH)
    max_words: Annotated[Integer, pydantic.Field(ge=1, le=MAX_SPAN_WORDS)] | None = None
    source: str | None = None


class _RowChoicesKeys(_PointerKeys):
    type: Literal["enum", "choice", "selection", "string"] = "enum"
    choices_from: str = pydantic.Field(min_length=1)


def is_pointer(spec: Spec) -> bool:
    return spec.get("type") == "span" or "choices_from" in spec


def read_pointer(blank: Field, raw: Spec, is_nullable: bool, is_list: bool) -> Field:
    """`blank` has the field's name and description."""
    if blank.conditions:
        raise ValueError("a span or choices_from cannot depend on another field, or be in a union")
    if raw.get("type") != "span":
        if is_list:
            raise ValueError("choices_from gives one choice, and not a list")
        choices = _RowChoicesKeys.model_validate(raw)
        pointer = RowChoices(choices.choices_from, is_nullable)
        return replace(blank, pointer=pointer, question=choices.question)
    spec = _SpanKeys.model_validate(raw)
    if spec.pattern:
        _check_pattern(spec.pattern)
    span = SpanSpec(is_nullable and not is_list, is_list, spec.pattern, spec.max_words, spec.source)
    return replace(blank, pointer=span, question=spec.question)


def choose_shortlists(fields: Sequence[Field], is_automatic: bool) -> list[Field]:
    """A field that needs one takes its whole family along, as they are then answered in turn."""
    limit = _MAX_LISTED_VALUES if is_automatic else MAX_VALUES

    def needs_one(field: Field) -> bool:
        size = next((c.shortlist for c in list_cases([field]) if c.shortlist is not None), None)
        is_large = len(field.texts) > limit and _can_be_shortlisted(field)
        return is_large if size is None else size > 0

    families = {find_root(field) for field in fields if needs_one(field)}
    return [_shortlist(f) if find_root(f) in families else f for f in fields]


def _can_be_shortlisted(field: Field) -> bool:
    return not (field.label_counts or field.numbers or field.is_omissible or field.is_presence)


def _shortlist(field: Field) -> Field:
    size = next((case.shortlist for case in list_cases([field]) if case.shortlist), None)
    return replace(field, pointer=Shortlist(size or DEFAULT_SHORTLIST))


def check_size(field: Field) -> None:
    if isinstance(field.pointer, Shortlist):
        if field.label_counts or field.is_omissible:
            raise ValueError("a list or a union's member cannot be, or depend on, a shortlist")
    elif len(field.texts) > MAX_VALUES:
        raise ValueError(
            f"has {len(field.texts):,} values; it needs 1 to {MAX_VALUES:,}. Only a choice of one"
            " string can have more, through a shortlist"
        )


def _check_pattern(pattern: str) -> None:
    num_repeats = 1
    for count in regex.findall(r"\{\s*(\d+)", pattern):
        num_repeats *= max(1, int(count))
        if num_repeats > _MAX_REPEATS and regex.search(r"\)\s*\{|\}\s*\{|\d{5}", pattern):
            raise ValueError("pattern: its counts in braces are too large; use + or *")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"pattern: {error}") from None
