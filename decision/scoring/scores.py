"""What the model made of one context, before any correction."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from decision.answers.fields import VariableScores
from decision.response import FieldAnswer, FieldTrace, ResultUsage


class ContextScores(NamedTuple):
    by_variable: dict[str, VariableScores]
    """Of the tree variables, by id."""
    greedy_answers: dict[str, FieldAnswer]
    usage: ResultUsage
    trace: dict[str, FieldTrace] | None


def average(by_order: Sequence[ContextScores]) -> ContextScores:
    """Over orders of the options. With several, no field is greedy and none is traced."""
    first, *others = by_order
    if not others:
        return first
    usage = ResultUsage(
        context_tokens=sum(scores.usage.context_tokens for scores in by_order),
        scored_rows=sum(scores.usage.scored_rows for scores in by_order),
        truncated_tokens=first.usage.truncated_tokens,
    )
    by_variable = {
        id_: _average([s.by_variable[id_] for s in by_order]) for id_ in first.by_variable
    }
    return first._replace(by_variable=by_variable, usage=usage)


def _average(by_order: list[VariableScores]) -> VariableScores:
    masses = [scores.label_mass for scores in by_order if scores.label_mass is not None]
    probabilities = np.mean([scores.probabilities for scores in by_order], axis=0).tolist()
    return VariableScores(probabilities, fmean(masses) if masses else None, by_order[0].num_nodes)
