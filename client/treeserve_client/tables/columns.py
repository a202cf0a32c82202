"""The columns that a request's answers add to a table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from decision.schema.field import Field
from decision.schema.parse import read_fields
from treeserve_client.batches import Outcome
from treeserve_client.tables.cells import is_same_name
from treeserve_client.wire.contexts import write_value
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.response import Result

if TYPE_CHECKING:
    import pyarrow as pa

_DIGITS = 4
_SUFFIXES = {"value": "", "prediction_set": "_set", "expected_value": "_expected"}


class _Column(NamedTuple):
    field: Field | None
    """None for the whole row."""
    part: str
    """The attribute of the field's answer or of the result, or else `truncated` or `error`."""

    @property
    def name(self) -> str:
        if self.field is None:
            return self.part
        return self.field.name + _SUFFIXES.get(self.part, f"_{self.part}")


class AnswerColumns:
    """The table's own columns, which are `taken`, keep their names."""

    def __init__(
        self, request: Mapping[str, Any], taken: Sequence[str], *, probabilities: bool = False
    ) -> None:
        self.request_keys: dict[str, Any] = {} if probabilities else {"top_probabilities": 0}
        """To send with the request, so that responses carry only what is written."""
        self._columns: dict[str, _Column] = {}
        for column in _list_columns(request, probabilities):
            name = column.name
            while any(is_same_name(name, other) for other in [*taken, *self._columns]):
                name = f"predicted_{name}"
            self._columns[name] = column
        self.names = list(self._columns)

    def fill(self, outcome: Outcome, place: str = "") -> dict[str, Any]:
        """A row's cells, as JSON values: all but the error, or the error alone, after `place`."""
        *names, error_name = self.names
        if isinstance(outcome, DecisionError):
            return {error_name: f"{place}: {outcome.message}" if place else outcome.message}
        return {name: _read_cell(self._columns[name], outcome) for name in names}

    @cached_property
    def arrow_schema(self) -> "pa.Schema":
        """It follows from the request, and not from any answer."""
        import pyarrow as pa

        return pa.schema({name: _choose_type(column) for name, column in self._columns.items()})

    def to_arrow(self, rows: Sequence[Mapping[str, Any]]) -> "pa.Table":
        """Of what `fill` gave for each row."""
        import pyarrow as pa

        text_types = pa.string(), pa.list_(pa.string())
        arrays = []
        for column in self.arrow_schema:
            cells = [row.get(column.name) for row in rows]
            is_text = column.type in text_types
            arrays.append(pa.array(map(_as_text, cells) if is_text else cells, column.type))
        return pa.Table.from_arrays(arrays, schema=self.arrow_schema)


def _list_columns(request: Mapping[str, Any], probabilities: bool) -> Iterable[_Column]:
    for field in read_fields(request):
        wanted = {
            "value": True,
            "probability": True,
            "probabilities": probabilities,
            "expected_value": probabilities and field.numbers,
            "prediction_set": request.get("coverage"),
            "abstain": request.get("max_error"),
        }
        yield from (_Column(field, part) for part, is_wanted in wanted.items() if is_wanted)
    if request.get("reasoning_tokens"):
        yield _Column(None, "reasoning")
    if request.get("truncate"):
        yield _Column(None, "truncated")
    if request.get("cascade", False) is not False:
        yield _Column(None, "model")
    yield _Column(None, "error")


def _read_cell(column: _Column, result: Result) -> Any:
    if column.part == "truncated":
        return bool(result.usage.truncated_tokens)
    if column.field is None:
        return (result.reasoning or "") if column.part == "reasoning" else result.model
    cell = getattr(result.fields[column.field.name], column.part)
    if column.part == "probabilities" and cell is not None:
        return {key: round(chance, _DIGITS) for key, chance in cell.items()}
    return round(cell, _DIGITS) if column.part == "probability" else cell


def _choose_type(column: _Column) -> "pa.DataType":
    import pyarrow as pa

    if (field := column.field) is None:
        return pa.bool_() if column.part == "truncated" else pa.string()
    if column.part == "probabilities":
        # pandas reads a struct as a dict, but a map as a list of pairs.
        return pa.struct(dict.fromkeys(field.keys, pa.float64()))
    if column.part not in ("value", "prediction_set"):
        return pa.bool_() if column.part == "abstain" else pa.float64()
    kinds = {type(value) for value in field.values if value is not None}
    if kinds in ({bool}, {int}):
        own = pa.bool_() if kinds == {bool} else pa.int64()
    else:
        own = pa.float64() if kinds in ({float}, {int, float}) else pa.string()
    return pa.list_(own) if field.label_counts or column.part == "prediction_set" else own


def _as_text(cell: Any) -> Any:
    """Where a field mixes strings with other values, those are written as JSON."""
    if isinstance(cell, list):
        return [_as_text(item) for item in cell]
    return None if cell is None else write_value(cell)
