"""From the probabilities of each question's replies to those of the variables."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from decision.answers.fields import VariableScores
from decision.schema.field import Field, list_cases


class Marginals:
    """Sums over the ways in which a list can begin, and over the values of a field's parents."""

    def __init__(self, fields: Sequence[Field], questions: Sequence[Field]) -> None:
        self._lists = [question for question in questions if question.label_counts]
        self._dependents = [field for field in fields if field.cases]
        cases = {(case.name, case.conditions): case for case in list_cases(fields)}
        self._steps = {
            case.id: [
                (parent := cases[name, case.conditions[:depth]], parent.texts.index(text))
                for depth, (name, text) in enumerate(case.conditions)
            ]
            for case in list_cases(self._dependents)
        }
        """For each case, the replies that lead to it."""

    def sum(self, by_question: Mapping[str, VariableScores]) -> dict[str, VariableScores]:
        """By the id of a variable."""
        scores = dict(by_question)
        for field in self._lists:
            labels = [scores[label.id] for label in field.variables]
            joined = _join_labels(field, scores.pop(field.id), labels)
            scores |= {label.id: own for label, own in zip(field.variables, joined, strict=True)}
        reach = {
            id_: math.prod(scores[parent.id].probabilities[index] for parent, index in steps)
            for id_, steps in self._steps.items()
        }
        for field in self._dependents:
            scores |= (_sum_labels if field.label_counts else _sum_values)(field, reach, scores)
        return scores


def _join_labels(
    field: Field, openings: VariableScores, labels: list[VariableScores]
) -> list[VariableScores]:
    """A label gets into a list in two ways: it opens the list, or it follows another.

    The chance of the second is that another label opens a longer list, times this label's own
    yes. If the list may not be empty, each chance is conditional on its having a label.
    """
    alone, followed = np.reshape(openings.probabilities[:-1], (2, -1))
    applies = np.array([label.probabilities[0] for label in labels])
    chances = alone + followed + (followed.sum() - followed) * applies
    if field.label_counts and 0 not in field.label_counts:
        chances /= alone.sum() + followed.sum() or 1
    first, *others = [
        label._replace(probabilities=[chance, 1 - chance])
        for label, chance in zip(labels, chances.clip(0, 1).tolist(), strict=True)
    ]
    return [first._replace(num_nodes=first.num_nodes + openings.num_nodes), *others]


def _sum_values(
    field: Field, reach: Mapping[str, float], scores: Mapping[str, VariableScores]
) -> dict[str, VariableScores]:
    chances = [0.0] * len(field.values)
    for case in field.cases:
        for value, chance in zip(case.values, scores[case.id].probabilities, strict=True):
            chances[field.find(value)] += reach[case.id] * chance
    if None in field.values:
        chances[field.find(None)] += max(0, 1 - sum(chances))
    return {field.id: _gather(chances, {case.id: scores[case.id] for case in field.cases})}


def _sum_labels(
    field: Field, reach: Mapping[str, float], scores: Mapping[str, VariableScores]
) -> dict[str, VariableScores]:
    chances = [0.0] * len(field.values)
    parts: list[dict[str, VariableScores]] = [{} for _ in field.values]
    for case in field.cases:
        for index, label in zip(map(field.find, case.values), case.variables, strict=True):
            chances[index] += reach[case.id] * scores[label.id].probabilities[0]
            parts[index][label.id] = scores[label.id]
    return {
        label.id: _gather([chance, max(0, 1 - chance)], own)
        for label, chance, own in zip(field.variables, chances, parts, strict=True)
    }


def _gather(probabilities: list[float], by_case: Mapping[str, VariableScores]) -> VariableScores:
    masses = [own.label_mass for own in by_case.values() if own.label_mass is not None]
    return VariableScores(
        probabilities,
        fmean(masses) if masses else None,
        sum(own.num_nodes for own in by_case.values()),
        {id_: own.probabilities for id_, own in by_case.items()},
    )
