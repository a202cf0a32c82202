"""Reads compact schemas and JSON Schema into fields."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, ValidationError

from decision.errors import InvalidRequestError, explain, quote
from decision.field import Aggregate, Field
from decision.grid import expand_grid
from decision.limits import MAX_FIELDS, MAX_VALUES

# Keywords that constrain nothing. Any other that is not understood is refused, never ignored.
_ANNOTATIONS = {"title", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "description"}
_OBJECT_KEYWORDS |= {"$schema", "$id", "$defs", "definitions"}
_ENUM_TYPES = ("enum", "choice", "selection")
_PYTHON_TYPES = {"string": (str,), "boolean": (bool,), "integer": (int,), "number": (int, float)}


def _check_number(value: Any) -> Any:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise ValueError("must be a finite number")
    return value


_Number = Annotated[Any, BeforeValidator(_check_number)]


class _Spec(BaseModel):
    """One field, in either dialect."""

    model_config = ConfigDict(extra="forbid", strict=True)

    type: Literal["boolean", "enum", "choice", "selection", "string", "integer", "number"] = "enum"
    description: str | None = None
    choices: list[Any] | None = pydantic.Field(
        None, validation_alias=AliasChoices("choices", "enum")
    )
    minimum: _Number = None
    maximum: _Number = None
    step: _Number = None
    multiple_of: _Number = pydantic.Field(None, validation_alias="multipleOf")
    aggregate: Aggregate = pydantic.Field(
        "mode", validation_alias=AliasChoices("aggregate", "x-aggregate")
    )


def parse_schema(schema: Mapping[str, Any]) -> tuple[Field, ...]:
    specs = _properties(schema) if _is_json_schema(schema) else schema
    if not 1 <= len(specs) <= MAX_FIELDS:
        raise InvalidRequestError(f"schema: has {len(specs):,} fields; it needs 1 to {MAX_FIELDS}")
    fields = []
    for name, spec in specs.items():
        try:
            fields.append(_parse_field(name, spec))
        except ValidationError as error:
            raise field_error(name, explain(error)) from None
        except UnicodeEncodeError:
            raise field_error(name, "holds an unpaired surrogate, which is not text") from None
        except ValueError as error:
            raise field_error(name, str(error)) from None
    return tuple(fields)


def field_error(name: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"schema field {quote(name)}: {problem}")


def _is_json_schema(schema: Mapping[str, Any]) -> bool:
    # Compact fields may have these names too, but a spec is an object that holds plain values.
    properties = schema.get("properties")
    return isinstance(schema.get("type"), str) or (
        isinstance(properties, dict) and all(isinstance(p, dict) for p in properties.values())
    )


def _constraints(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in schema.items()
        if key not in _ANNOTATIONS and (key == "x-aggregate" or not key.startswith("x-"))
    }


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    if schema.get("type", "object") != "object" or not isinstance(properties, dict):
        raise InvalidRequestError(
            'schema: must be {name: {"type": ...}}, or a JSON Schema object with properties'
        )
    if unknown := _constraints(schema).keys() - _OBJECT_KEYWORDS:
        raise InvalidRequestError(f"schema: the keyword {quote(min(unknown))} is not supported")
    required = schema.get("required", [])
    if not isinstance(required, list):
        raise InvalidRequestError("schema: required must be a list of names")
    for name in required:
        if not isinstance(name, str) or name not in properties:
            raise InvalidRequestError(f"schema: {quote(name)} is required but not in properties")
    return properties


def _parse_field(name: str, raw_spec: object) -> Field:
    if not name:
        raise ValueError("the name is empty")
    if not isinstance(raw_spec, dict):
        raise ValueError('must be an object, such as {"type": "boolean"}')
    spec = _Spec.model_validate(_constraints(raw_spec))
    texts, step = _allowed_texts(spec)
    field = Field(name, texts, spec.description or "", step, spec.aggregate)
    "".join([name, field.description, *texts]).encode()
    if spec.aggregate != "mode" and not field.ascending:
        raise ValueError(f"aggregate {spec.aggregate} needs numeric values")
    return field


def _allowed_texts(spec: _Spec) -> tuple[tuple[str, ...], str | None]:
    if spec.choices is None and spec.type in ("integer", "number"):
        return _range_texts(spec)
    if any(x is not None for x in (spec.minimum, spec.maximum, spec.step, spec.multiple_of)):
        raise ValueError("minimum, maximum and step are for an integer or number without choices")
    if spec.choices is not None:
        return _choice_texts(spec.choices, spec.type), None
    if spec.type == "boolean":
        return ("true", "false"), None
    raise ValueError("has no finite set of answers: give it choices, or a boolean or numeric type")


def _range_texts(spec: _Spec) -> tuple[tuple[str, ...], str]:
    if spec.minimum is None or spec.maximum is None:
        raise ValueError(f"type {spec.type} needs minimum and maximum")
    if spec.step is not None and spec.multiple_of is not None:
        raise ValueError("give step or multipleOf, not both")
    step = spec.multiple_of if spec.step is None else spec.step
    if step is None:
        if spec.type == "number":
            raise ValueError("type number needs step (multipleOf in JSON Schema)")
        step = 1
    if step <= 0:
        raise ValueError("the step must be above zero")
    from_zero = spec.step is None
    if spec.type == "integer" and (step % 1 or (spec.minimum % 1 and not from_zero)):
        raise ValueError("type integer needs a whole minimum and step")
    return expand_grid(spec.minimum, spec.maximum, step, from_zero=from_zero)


def _choice_texts(choices: list[Any], type_name: str) -> tuple[str, ...]:
    if not 1 <= len(choices) <= MAX_VALUES:
        raise ValueError(f"has {len(choices):,} values; it needs 1 to {MAX_VALUES:,}")
    texts = []
    earlier: dict[str | float, object] = {}
    for value in choices:
        if isinstance(value, dict | list) or (
            type(value) in (int, float) and not abs(value) < 1e300
        ):
            raise ValueError(f"{quote(value)} is not a string, finite number, boolean or null")
        if type_name not in _ENUM_TYPES and type(value) not in _PYTHON_TYPES[type_name]:
            raise ValueError(f"{quote(value)} is not of type {type_name}")
        texts.append(json.dumps(value, ensure_ascii=False))
        # 1 and "1" share a key; 1 and 1.0 are one number.
        for identity in {value} if isinstance(value, str) else _identities(value, texts[-1]):
            if identity in earlier:
                raise ValueError(
                    f"{quote(earlier[identity])} and {quote(value)} are the same value"
                )
            earlier[identity] = value
    return tuple(texts)


def _identities(value: float | None, text: str) -> set[str | float]:
    return {text} if value is None or isinstance(value, bool) else {text, value}
