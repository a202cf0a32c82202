"""Which layers' hidden states `calibrate` reads."""

from collections.abc import Sequence

from decision.schema.field import Field, list_variables
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import MAX_STATE_WEIGHTS
from treeserve_client.wire.response import StateShape

# In sixths of the model. Earlier layers know little but the words.
_DEPTHS = 2, 3, 4, 5, 6
# They are all in memory, at two bytes each.
_MAX_NUMBERS = 2**28


def choose_layers(
    shape: StateShape | None, fields: Sequence[Field], num_rows: int, last_layer: int | None
) -> list[int]:
    """Raises `InvalidRequestError`, with the cause alone, if it can read none."""
    if shape is None:
        raise InvalidRequestError("the model's scorer cannot read them")
    if last_layer and last_layer > shape.num_layers:
        raise InvalidRequestError(f"the model has only {shape.num_layers:,} layers")
    usual = {max(1, round(shape.num_layers * depth / 6)) for depth in _DEPTHS}
    layers, variables = sorted(usual | {last_layer or max(usual)}), list_variables(fields)
    num_values = sum(len(variable.texts) for variable in variables)
    if num_values > (limit := MAX_STATE_WEIGHTS // shape.width):
        raise InvalidRequestError(f"the schema has {num_values:,} values, and {limit:,} would fit")
    if num_rows > (limit := _MAX_NUMBERS // (len(variables) * len(layers) * shape.width)):
        raise InvalidRequestError(f"there are {num_rows:,} rows, and {limit:,} would fit in memory")
    return layers
