"""From probabilities to a field's answer, and from the answers to the decision."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from decision.answers.aggregate import choose, choose_labels, quantile
from decision.response import FieldAnswer, Value
from decision.schema.field import Field


class VariableScores(NamedTuple):
    """Of a variable whose every value was scored."""

    probabilities: list[float]
    label_mass: float | None
    num_nodes: int


def answer_fields(
    fields: Sequence[Field], scores: Mapping[str, VariableScores], known: Mapping[str, FieldAnswer]
) -> dict[str, FieldAnswer]:
    return {
        f.name: known.get(f.name) or _answer_field(f, [scores[v.id] for v in f.variables])
        for f in fields
    }


def weigh_decision(answers: Mapping[str, FieldAnswer]) -> float:
    """The probability of all the reported values together, if fields are independent."""
    return math.prod(answer.probability for answer in answers.values())


def _answer_field(field: Field, scores: Sequence[VariableScores]) -> FieldAnswer:
    """`scores` has one for each of the field's variables."""
    value: Value | list[Value]
    interval = None
    if field.label_counts:
        probabilities = [own.probabilities[0] for own in scores]
        labels = choose_labels(probabilities, field.label_counts)
        value = [field.values[index] for index in sorted(labels)]
        probability = math.prod(p if i in labels else 1 - p for i, p in enumerate(probabilities))
    else:
        probabilities = scores[0].probabilities
        chosen = choose(field, probabilities)
        value, probability = field.values[chosen], probabilities[chosen]
        if field.ascending:
            low, high = quantile(field, probabilities, 0.1), quantile(field, probabilities, 0.9)
            interval = field.values[low], field.values[high]
    return FieldAnswer(
        value=value,
        probability=min(probability, 1.0),
        probabilities=dict(zip(field.keys, probabilities, strict=True)),
        interval_p10_p90=interval,
        scored_nodes=sum(own.num_nodes for own in scores),
        tree=True,
        label_mass=min((s.label_mass for s in scores if s.label_mass is not None), default=None),
    )


def assemble(fields: Sequence[Field], answers: Mapping[str, FieldAnswer]) -> dict[str, Any]:
    """The values in the schema's own shape. An optional object's presence precedes its fields."""
    decision: dict[str, Any] = {}
    for field in fields:
        holder = decision
        for name in field.path[:-1]:
            if (holder := holder.setdefault(name, {})) is None:
                break
        else:
            value = answers[field.name].value
            holder[field.path[-1]] = ({} if value else None) if field.is_presence else value
    return decision
