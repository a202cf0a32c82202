"""From probabilities to a field's answer, and from the answers to the decision."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from decision.answers.aggregate import choose, choose_labels, expect, quantile
from decision.schema.field import Field, list_cases, list_variables
from treeserve_client.wire.response import FieldAnswer, Value


class VariableScores(NamedTuple):
    """Of a variable whose every value was scored."""

    probabilities: list[float]
    label_mass: float | None
    num_nodes: int
    by_case: Mapping[str, list[float]] | None = None
    """Of a dependent variable, until a profile corrects it: given each case's conditions, by id."""


def make_even_scores(fields: Sequence[Field]) -> dict[str, VariableScores]:
    """In place of those of a model that has not scored the context."""
    return {
        variable.id: VariableScores([1 / len(variable.texts)] * len(variable.texts), None, 0)
        for variable in list_variables(fields)
    }


def answer_fields(
    fields: Sequence[Field], scores: Mapping[str, VariableScores], known: Mapping[str, FieldAnswer]
) -> dict[str, FieldAnswer]:
    scored = {f.name: [scores[v.id] for v in f.variables] for f in fields if f.name not in known}
    chosen = _choose_values([field for field in fields if field.name in scored], scored)
    return {
        f.name: known.get(f.name) or answer_field(f, chosen[f.name], scored[f.name]) for f in fields
    }


def weigh_decision(answers: Mapping[str, FieldAnswer]) -> float:
    """The probability of all the reported values together, if fields are independent."""
    return math.prod(answer.probability for answer in answers.values())


def is_sure(answers: Mapping[str, FieldAnswer], threshold: float) -> bool:
    """Whether a cascade's first stage keeps them. A threshold of 0 keeps all."""
    return not threshold or weigh_decision(answers) > threshold


def _choose_values(
    fields: Sequence[Field], scores: Mapping[str, Sequence[VariableScores]]
) -> dict[str, Value | list[Value]]:
    """Parents first, so that each field chooses only among the values that they allow."""
    chosen: dict[str, Value | list[Value]] = {}
    pairs = [(case, field) for field in fields for case in field.cases or [field]]
    for case, field in sorted(pairs, key=lambda pair: len(pair[0].conditions)):
        if field.name in chosen or not case.holds(chosen):
            continue
        chances = _weigh_case(field, case, scores[field.name])
        if case.label_counts:
            labels = sorted(choose_labels(chances, case.label_counts))
            chosen[field.name] = [case.values[index] for index in labels]
        else:
            chosen[field.name] = case.values[choose(case, chances)]
    return {f.name: chosen.get(f.name, [] if f.label_counts else None) for f in fields}


def _weigh_case(field: Field, case: Field, scores: Sequence[VariableScores]) -> list[float]:
    """The probabilities of its values or labels, given that it holds."""
    if case is field:
        return _list_probabilities(field, scores)
    indices = list(map(field.find, case.values))
    if field.label_counts:
        labels = zip(case.variables, (scores[index] for index in indices), strict=True)
        return [(own.by_case[v.id] if own.by_case else own.probabilities)[0] for v, own in labels]
    if by_case := scores[0].by_case:
        return by_case[case.id]
    allowed = [scores[0].probabilities[index] for index in indices]
    total = sum(allowed) or 1
    return [chance / total for chance in allowed]


def _list_probabilities(field: Field, scores: Sequence[VariableScores]) -> list[float]:
    return (
        [own.probabilities[0] for own in scores] if field.label_counts else scores[0].probabilities
    )


def answer_field(
    field: Field, value: Value | list[Value], scores: Sequence[VariableScores]
) -> FieldAnswer:
    """`scores` has one for each of the field's variables."""
    probabilities, interval = _list_probabilities(field, scores), None
    if isinstance(value, list):
        labels = set(map(field.find, value))
        probability = math.prod(p if i in labels else 1 - p for i, p in enumerate(probabilities))
    else:
        probability = probabilities[field.find(value)]
    if field.ascending:
        low, high = quantile(field, probabilities, 0.1), quantile(field, probabilities, 0.9)
        interval = field.values[low], field.values[high]
    return FieldAnswer(
        value=value,
        probability=min(probability, 1.0),
        probabilities=dict(zip(field.keys, probabilities, strict=True)),
        interval_p10_p90=interval,
        expected_value=expect(field, probabilities),
        scored_nodes=sum(own.num_nodes for own in scores),
        tree=True,
        label_mass=min((s.label_mass for s in scores if s.label_mass is not None), default=None),
    )


def assemble(fields: Sequence[Field], answers: Mapping[str, FieldAnswer]) -> dict[str, Any]:
    """The values in the schema's own shape. An optional object's presence precedes its fields."""
    decision: dict[str, Any] = {}
    values = {name: answer.value for name, answer in answers.items()}
    for field in fields:
        if field.is_omissible and not any(case.holds(values) for case in list_cases([field])):
            continue
        holder = decision
        for name in field.path[:-1]:
            if (holder := holder.setdefault(name, {})) is None:
                break
        else:
            value = values[field.name]
            holder[field.path[-1]] = ({} if value else None) if field.is_presence else value
    return decision
