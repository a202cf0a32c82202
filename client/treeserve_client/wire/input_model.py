"""Bases for what callers send. Refusing a million mistakes costs as little as refusing one."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from treeserve_client.wire.errors import InvalidRequestError, explain

MAX_KEYS = 256
"""Of an object whose keys the API names. Records and schemas name their own."""


def _fail_fast(node: object) -> None:
    if isinstance(node, dict):
        if node.get("type") in ("list", "tuple", "dict"):
            node["fail_fast"] = True
        node = [value for key, value in node.items() if key not in ("default", "metadata")]
    if isinstance(node, list | tuple):
        for child in node:
            _fail_fast(child)


class InputModel(BaseModel):
    """Its lists and dicts stop at their first bad item."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _count_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and len(data) > MAX_KEYS:
            raise ValueError(f"an object has {len(data):,} keys; the limit is {MAX_KEYS}")
        return data


class RequestModel(InputModel):
    """An optional key that is null counts as left out, as SDKs write null for what is unset."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict) or all(value is not None for value in data.values()):
            return data
        fields = cls.model_fields.items()
        required = {field.alias or name for name, field in fields if field.is_required()}
        return {key: value for key, value in data.items() if value is not None or key in required}


class ClosedModel(RequestModel):
    """A key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def from_data(cls, data: object) -> Self:
        try:
            return cls.model_validate(data, by_alias=True, by_name=False)
        except ValidationError as error:
            raise InvalidRequestError(explain(error, data=data)) from None
