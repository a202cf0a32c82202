"""For the page's race: the JSON Schema under which generation gives a decision's own values."""

from typing import Any

from decision.schema.field import Field
from decision.schema.parse import read_fields
from treeserve_client.wire.request import DecisionRequest


def write_grammar(request: DecisionRequest) -> dict[str, Any]:
    """Nested fields are flat, as in a result's `fields`."""
    properties = {field.name: _describe(field) for field in read_fields(request)}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _describe(field: Field) -> dict[str, Any]:
    if field.is_open:
        text = {"type": ["string", "null"] if field.allows_null else "string"}
        return {"type": "array", "items": text} if field.is_list else text
    one = {"enum": field.values}
    if counts := field.label_counts:
        return {"type": "array", "items": one, "minItems": counts[0], "maxItems": counts[-1]}
    return one
