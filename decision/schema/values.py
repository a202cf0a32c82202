"""The values that one spec allows, compact or in JSON Schema. Failures are `ValueError`."""

import json
import operator
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from decision.schema.field import BOOLEAN_TEXTS, Aggregate, Combine
from decision.schema.grid import expand_grid
from treeserve_client.wire.errors import quote
from treeserve_client.wire.json_input import Integer, as_integer
from treeserve_client.wire.limits import MAX_SHORTLIST, MAX_SHORTLISTED_VALUES

_PYTHON_TYPES = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (),
} | dict.fromkeys(["enum", "choice", "selection"], (str, bool, int, float))
_NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
_HINT = "give it choices (a Literal or an Enum, in pydantic), or a boolean or numeric type"


def _list_types(kind: Any) -> list[Any]:
    kinds = kind if isinstance(kind, list) and kind else [kind]
    if unknown := [one for one in kinds if not isinstance(one, str) or one not in _PYTHON_TYPES]:
        raise ValueError(f"{quote(unknown[0])} is none of {', '.join(_PYTHON_TYPES)}")
    return kinds


def _check_number(value: Any) -> Any:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise ValueError("must be a finite number")
    return value


def _list_choices(choices: Any) -> Any:
    if isinstance(choices, dict):
        return [{"value": value, "description": note} for value, note in choices.items()]
    return choices


_Number = Annotated[Any, BeforeValidator(_check_number)]


class Choice(NamedTuple):
    text: str
    """The value's JSON."""
    note: str = ""


class ValueSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    kinds: Annotated[list[str], BeforeValidator(_list_types)] = Field(
        ["enum"], validation_alias="type"
    )
    description: str | None = None
    question: str = ""
    choices: Annotated[list[Any] | None, BeforeValidator(_list_choices)] = Field(
        None, validation_alias=AliasChoices("choices", "enum")
    )
    const: Any = None
    minimum: _Number = None
    maximum: _Number = None
    above: _Number = Field(None, validation_alias="exclusiveMinimum")
    below: _Number = Field(None, validation_alias="exclusiveMaximum")
    step: _Number = None
    multiple_of: _Number = Field(None, validation_alias="multipleOf")
    min_length: Integer | None = Field(None, validation_alias="minLength")
    max_length: Integer | None = Field(None, validation_alias="maxLength")
    pattern: str | None = None
    aggregate: Aggregate = Field("mode", validation_alias=AliasChoices("aggregate", "x-aggregate"))
    combine: Combine | None = None
    shortlist: Annotated[Integer, Field(ge=0, le=MAX_SHORTLIST)] | None = None

    def expand(self) -> tuple[list[Choice], str | None]:
        """The values, and their spacing if they are a range."""
        listed = self.choices
        if "const" in self.model_fields_set:
            if listed is not None and listed != [self.const]:
                raise ValueError("give const or enum, not both")
            listed = [self.const]
        if listed is not None:
            return self._read_choices(listed), None
        of_text = self.min_length, self.max_length, self.pattern
        if "string" in self.kinds or (self.kinds == ["enum"] and of_text != (None, None, None)):
            raise ValueError(
                f"free text cannot be scored, as it has no finite set of answers: {_HINT}."
                " For a piece of the context, use the type span"
            )
        if of_text != (None, None, None):
            raise ValueError("minLength, maxLength and pattern are for strings")
        is_range = not {"integer", "number"}.isdisjoint(self.kinds)
        if not is_range and any(key is not None for key in (*self._bounds, *self._steps)):
            raise ValueError("bounds and step are for an integer or number")
        texts, step = self._expand_range() if is_range else ((), None)
        if "boolean" in self.kinds:
            texts, step = (*BOOLEAN_TEXTS, *texts), None
        if not texts and self.kinds != ["null"]:
            raise ValueError(f"has no finite set of answers: {_HINT}")
        return list(map(Choice, texts or ["null"])), step

    @property
    def _bounds(self) -> tuple[Any, ...]:
        return self.minimum, self.maximum, self.above, self.below

    @property
    def _steps(self) -> tuple[Any, ...]:
        return self.step, self.multiple_of

    def _read_choices(self, listed: list[Any]) -> list[Choice]:
        """Those that the bounds and lengths leave."""
        check_count(len(listed))
        if self.pattern is not None:  # a caller's pattern could take any time to match
            raise ValueError("pattern is not supported: list only the values that match it")
        if self._steps != (None, None):
            raise ValueError("step and multipleOf are for an integer or number without choices")
        noted = [pair for pair in map(self._read_choice, listed) if self._is_within(pair[0])]
        if not noted:
            raise ValueError("none of its choices lies within its bounds or lengths")
        return [Choice(json.dumps(value, ensure_ascii=False), note) for value, note in noted]

    def _is_within(self, value: Any) -> bool:
        limits: tuple[Any, ...] = self._bounds if type(value) in (int, float) else ()
        if isinstance(value, str):
            value, limits = len(value), (self.min_length, self.max_length)
        tests = zip((operator.ge, operator.le, operator.gt, operator.lt), limits, strict=False)
        return all(limit is None or holds(value, limit) for holds, limit in tests)

    def _expand_range(self) -> tuple[tuple[str, ...], str]:
        kind = "number" if "number" in self.kinds else "integer"
        low = max((x for x in (self.minimum, self.above) if x is not None), default=None)
        high = min((x for x in (self.maximum, self.below) if x is not None), default=None)
        if low is None or high is None:
            raise ValueError(f"type {kind} needs minimum and maximum (ge and le, in pydantic)")
        if self.step is not None and self.multiple_of is not None:
            raise ValueError("give step or multipleOf, not both")
        step = self.multiple_of if self.step is None else self.step
        if step is None:
            if kind == "number":
                raise ValueError("type number needs step (multipleOf in JSON Schema)")
            step = 1
        if step <= 0:
            raise ValueError("the step must be above zero")
        from_zero = self.step is None
        if kind == "integer" and (step % 1 or (low % 1 and not from_zero)):
            raise ValueError("type integer needs a whole minimum and step")
        return expand_grid(low, high, step, from_zero=from_zero, excluded=(self.above, self.below))

    def _read_choice(self, value: Any) -> tuple[Any, str]:
        """With its note. A listed null is meant, whatever the type."""
        note = None
        if isinstance(value, dict) and value.keys() - {"description"} == {"value"}:
            value, note = value["value"], value.get("description")
        if not isinstance(note, str | None):
            raise ValueError(f"the description of {quote(value)} must be a string")
        if not isinstance(value, str | None) and not (
            isinstance(value, int | float) and abs(value) < 1e300
        ):
            raise ValueError(f"{quote(value)} is not a string, finite number, boolean or null")
        allowed = {type(None), *(own for kind in self.kinds for own in _PYTHON_TYPES[kind])}
        read: object = value
        if str not in allowed and isinstance(value, str) and _NUMERAL.fullmatch(value):
            read = json.loads(value)  # Gemini and Java's generators list numbers as strings
        read = read if float in allowed else as_integer(read)
        if type(read) not in allowed:
            raise ValueError(f"{quote(value)} is not of type {' or '.join(self.kinds)}")
        return read, note or ""


def check_count(num_values: int) -> None:
    if not 1 <= num_values <= MAX_SHORTLISTED_VALUES:
        raise ValueError(f"has {num_values:,} values; it needs 1 to {MAX_SHORTLISTED_VALUES:,}")


def check_distinct(values: Iterable[Any], keys: Iterable[str]) -> None:
    """1 and "1" share a key; 1 and 1.0 are one number."""
    earlier: dict[str | float, object] = {}
    for value, key in zip(values, keys, strict=True):
        for identity in {key, value} if type(value) in (int, float) else {key}:
            if identity in earlier:
                raise ValueError(
                    f"{quote(earlier[identity])} and {quote(value)} are the same value"
                )
            earlier[identity] = value
