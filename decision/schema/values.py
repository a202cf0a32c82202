"""The values that one spec allows, compact or in JSON Schema. Failures are `ValueError`."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from decision.schema.field import BOOLEAN_TEXTS, Aggregate
from decision.schema.grid import expand_grid
from treewire.errors import quote
from treewire.limits import MAX_VALUES

_PYTHON_TYPES = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}
_Type = Literal["boolean", "enum", "choice", "selection", "string", "integer", "number", "null"]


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

    type: _Type = "enum"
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
    aggregate: Aggregate = Field("mode", validation_alias=AliasChoices("aggregate", "x-aggregate"))

    def expand(self) -> tuple[list[Choice], str | None]:
        """The values, and their spacing if they are a range."""
        listed = self.choices
        if "const" in self.model_fields_set:
            if listed is not None and listed != [self.const]:
                raise ValueError("give const or enum, not both")
            listed = [self.const]
        if listed is None and self.type in ("integer", "number"):
            texts, step = self._expand_range()
            return list(map(Choice, texts)), step
        bounds = self.minimum, self.maximum, self.above, self.below, self.step, self.multiple_of
        if any(bound is not None for bound in bounds):
            raise ValueError("bounds and step are for an integer or number without choices")
        if listed is not None:
            check_count(len(listed))
            return [self._read_choice(choice) for choice in listed], None
        if self.type in ("boolean", "null"):
            return list(map(Choice, BOOLEAN_TEXTS if self.type == "boolean" else ["null"])), None
        raise ValueError(
            "has no finite set of answers: give it choices (a Literal or an Enum, in pydantic),"
            " or a boolean or numeric type"
        )

    def _expand_range(self) -> tuple[tuple[str, ...], str]:
        low = max((x for x in (self.minimum, self.above) if x is not None), default=None)
        high = min((x for x in (self.maximum, self.below) if x is not None), default=None)
        if low is None or high is None:
            raise ValueError(f"type {self.type} needs minimum and maximum (ge and le, in pydantic)")
        if self.step is not None and self.multiple_of is not None:
            raise ValueError("give step or multipleOf, not both")
        step = self.multiple_of if self.step is None else self.step
        if step is None:
            if self.type == "number":
                raise ValueError("type number needs step (multipleOf in JSON Schema)")
            step = 1
        if step <= 0:
            raise ValueError("the step must be above zero")
        from_zero = self.step is None
        if self.type == "integer" and (step % 1 or (low % 1 and not from_zero)):
            raise ValueError("type integer needs a whole minimum and step")
        return expand_grid(low, high, step, from_zero=from_zero, excluded=(self.above, self.below))

    def _read_choice(self, value: Any) -> Choice:
        note = None
        if isinstance(value, dict) and value.keys() - {"description"} == {"value"}:
            value, note = value["value"], value.get("description")
        if not isinstance(note, str | None):
            raise ValueError(f"the description of {quote(value)} must be a string")
        if not isinstance(value, str | None) and not (
            isinstance(value, int | float) and abs(value) < 1e300
        ):
            raise ValueError(f"{quote(value)} is not a string, finite number, boolean or null")
        if type(value) not in _PYTHON_TYPES.get(self.type, [type(value)]):
            raise ValueError(f"{quote(value)} is not of type {self.type}")
        return Choice(json.dumps(value, ensure_ascii=False), note or "")


def check_count(num_values: int) -> None:
    if not 1 <= num_values <= MAX_VALUES:
        raise ValueError(f"has {num_values:,} values; it needs 1 to {MAX_VALUES:,}")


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
