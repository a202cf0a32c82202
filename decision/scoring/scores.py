"""What the model made of one context, before any correction."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np

from decision.answers.fields import VariableScores
from decision.scoring.states import States
from treeserve_client.wire.response import Evidence, FieldAnswer, FieldTrace, ResultUsage

EvidenceByField: TypeAlias = dict[str, list[Evidence]]


class ContextScores(NamedTuple):
    by_variable: dict[str, VariableScores]
    """Of the tree variables, by id."""
    known_answers: dict[str, FieldAnswer]
    """Of the fields that no profile corrects: greedy ones, and those that point."""
    usage: ResultUsage
    trace: dict[str, FieldTrace] | None
    reasoning: str | None = None
    states: States | None = None


def average(by_order: Sequence[ContextScores]) -> ContextScores:
    """Over orders of the options, none of which is greedy or traced. All else is the first's."""
    first, *others = by_order
    if not others:
        return first
    usage = ResultUsage(
        context_tokens=sum(scores.usage.context_tokens for scores in by_order),
        scored_rows=sum(scores.usage.scored_rows for scores in by_order),
        truncated_tokens=first.usage.truncated_tokens,
        reasoning_tokens=count_reasoning_tokens([scores.usage for scores in by_order]),
    )
    by_variable = {
        id_: average_orders([s.by_variable[id_] for s in by_order]) for id_ in first.by_variable
    }
    return first._replace(by_variable=by_variable, usage=usage)


def count_reasoning_tokens(usages: Sequence[ResultUsage]) -> int | None:
    counts = [usage.reasoning_tokens for usage in usages if usage.reasoning_tokens is not None]
    return sum(counts) if counts else None


def average_orders(by_order: list[VariableScores]) -> VariableScores:
    masses = [scores.label_mass for scores in by_order if scores.label_mass is not None]
    probabilities = np.mean([scores.probabilities for scores in by_order], axis=0).tolist()
    cases = [scores.by_case for scores in by_order if scores.by_case]
    by_case = (
        {id_: np.mean([c[id_] for c in cases], axis=0).tolist() for id_ in cases[0]}
        if cases
        else None
    )
    mass = fmean(masses) if masses else None
    return VariableScores(probabilities, mass, by_order[0].num_nodes, by_case)
