"""The columns that a task's answers add to a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treeserve_client.cutting import Outcome
from treeserve_client.tables.cells import is_same_name
from treeserve_client.tables.frame import Column, ColumnType
from treeserve_client.wire.contexts import write_value
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.response import FieldDescription, Result

_DIGITS = 4
_SUFFIXES = {"value": "", "prediction_set": "_set", "expected_value": "_expected"}
# Each is a list, of this attribute of every sentence.
_EVIDENCE_PARTS = {"evidence": "text", "evidence_start": "start", "evidence_end": "end"}


class _Part(NamedTuple):
    field: FieldDescription | None
    """None for the whole row."""
    attribute: str
    """Of the field's answer or of the result, or else `truncated` or `error`."""

    @property
    def name(self) -> str:
        if self.field is None:
            return self.attribute
        return self.field.name + _SUFFIXES.get(self.attribute, f"_{self.attribute}")


def ask_for_columns(task: Mapping[str, Any], probabilities: bool) -> dict[str, Any]:
    """The task, such that its responses carry only what is written."""
    return {**task} if probabilities else {**task, "top_probabilities": 0}


class AnswerColumns:
    """The table's own columns, which are `taken`, keep their names."""

    def __init__(
        self,
        task: Mapping[str, Any],
        fields: Sequence[FieldDescription],
        taken: Sequence[str],
        *,
        probabilities: bool = False,
    ) -> None:
        self._parts: dict[str, _Part] = {}
        for part in _list_parts(task, fields, probabilities):
            name = part.name
            while any(is_same_name(name, other) for other in [*taken, *self._parts]):
                name = f"predicted_{name}"
            self._parts[name] = part
        self.names = list(self._parts)
        self.types = {name: _choose_type(part) for name, part in self._parts.items()}
        """They follow from the task, and not from any answer."""

    def fill(self, outcome: Outcome, place: str = "") -> dict[str, Any]:
        """A row's cells, as JSON values: all but the error, or the error alone, after `place`."""
        *names, error_name = self.names
        if isinstance(outcome, DecisionError):
            return {error_name: f"{place}: {outcome.message}" if place else outcome.message}
        return {name: _read_cell(self._parts[name], outcome) for name in names}

    def gather(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
        """Of what `fill` gave for each row."""
        return {
            name: Column(kind, [_convert(row.get(name), kind.item) for row in rows])
            for name, kind in self.types.items()
        }


def _list_parts(
    task: Mapping[str, Any], fields: Sequence[FieldDescription], probabilities: bool
) -> Iterable[_Part]:
    for field in fields:
        wanted = {
            "value": True,
            "probability": True,
            "probabilities": probabilities,
            "expected_value": probabilities and field.is_numeric,
            "prediction_set": task.get("coverage") and not field.kind,
            "abstain": task.get("max_error"),
            **dict.fromkeys(["start", "end", "source"], field.kind == "span"),
            "index": field.kind == "choices_from",
            **dict.fromkeys(_EVIDENCE_PARTS, task.get("evidence")),
        }
        yield from (_Part(field, own) for own, is_wanted in wanted.items() if is_wanted)
    if task.get("reasoning_tokens"):
        yield _Part(None, "reasoning")
    if task.get("truncate"):
        yield _Part(None, "truncated")
    if task.get("cascade") is not None and task["cascade"] is not False:  # 0 is a threshold
        yield _Part(None, "model")
    yield _Part(None, "error")


def _read_cell(part: _Part, result: Result) -> Any:
    if part.attribute == "truncated":
        return bool(result.usage.truncated_tokens)
    if part.field is None:
        return (result.reasoning or "") if part.attribute == "reasoning" else result.model
    answer = result.fields[part.field.name]
    if part.attribute in _EVIDENCE_PARTS:
        return [getattr(own, _EVIDENCE_PARTS[part.attribute]) for own in answer.evidence or ()]
    cell = getattr(answer, part.attribute)
    if part.attribute == "probabilities" and cell is not None:
        return {key: round(chance, _DIGITS) for key, chance in cell.items()}
    return round(cell, _DIGITS) if part.attribute == "probability" else cell


def _choose_type(part: _Part) -> ColumnType:
    field, attribute = part
    if attribute in ("truncated", "abstain"):
        return ColumnType(bool)
    if field is None:
        return ColumnType(str)
    if attribute in _EVIDENCE_PARTS:
        return ColumnType(str if attribute == "evidence" else int, is_list=True)
    if attribute in ("start", "end", "source", "index"):
        return ColumnType(str if attribute == "source" else int, field.is_list)
    if attribute == "probabilities":  # as JSON, where each row has other keys
        return ColumnType(str) if field.kind else ColumnType(float, keys=field.keys)
    if attribute not in ("value", "prediction_set"):
        return ColumnType(float)
    kinds = {type(value) for value in field.values if value is not None}
    item = kinds.pop() if len(kinds) == 1 else float if kinds == {int, float} else str
    return ColumnType(item, is_list=field.is_list or attribute == "prediction_set")


def _convert(cell: Any, item: type) -> Any:
    """Where a field mixes strings with other values, those are written as JSON."""
    if isinstance(cell, list):
        return [_convert(own, item) for own in cell]
    if cell is None or (isinstance(cell, dict) and item is not str):
        return cell
    return write_value(cell) if item is str else item(cell)
