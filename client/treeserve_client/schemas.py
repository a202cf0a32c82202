"""From a caller's schema to a request's, and from a decision back to the caller's type."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError, create_model

from treeserve_client.enum_literals import restore_members
from treeserve_client.wire.errors import DecisionError, explain, quote

Schema: TypeAlias = object
"""A pydantic model, a plain schema, or one field's type. No annotation covers `Literal[...]`."""

LONE_FIELD = "answer"
_TYPING_MODULES = ("types", "typing", "typing_extensions")


class SchemaAdapter:
    def __init__(self, schema: Schema) -> None:
        is_type = isinstance(schema, type) or type(schema).__module__ in _TYPING_MODULES
        if not (is_type or isinstance(schema, Mapping)):
            kinds = "a pydantic model, a dict, an Enum or a Literal"
            raise TypeError(f"the schema must be {kinds}, but is {quote(schema)}")
        self._model: type[BaseModel] | None = None
        self._is_lone_field = False
        if isinstance(schema, Mapping):
            self.json_schema = dict(schema)
            return
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            self._model = schema
        else:
            fields: dict[str, Any] = {LONE_FIELD: (schema, ...)}
            self._model, self._is_lone_field = create_model("Schema", **fields), True
        self.json_schema = self._model.model_json_schema()

    def write_example(self, example: Any) -> Any:
        """Its decision may be given as `read` returns one."""
        if not (self._is_lone_field and isinstance(example, Mapping) and "decision" in example):
            return example
        decision = example["decision"]
        is_named = isinstance(decision, Mapping)
        return example if is_named else {**example, "decision": {LONE_FIELD: decision}}

    def read(self, decision: dict[str, Any]) -> Any:
        """An instance of the schema, or the `DecisionError` of a validator that refuses it."""
        if (model := self._model) is None:
            return decision
        restored = restore_members(model.__pydantic_core_schema__, decision)
        try:
            if restored == decision:
                # As JSON, in which even a strict model takes an enum by its value.
                instance = model.model_validate_json(json.dumps(decision))
            else:
                instance = model.model_validate(restored, strict=False)
        except ValidationError as error:
            return DecisionError(f"{model.__name__} refused the answer: {explain(error)}")
        return getattr(instance, LONE_FIELD) if self._is_lone_field else instance
