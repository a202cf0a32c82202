"""What the model made of one context, before any correction."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from decision.answers.fields import Tally
from decision.response import FieldAnswer, FieldTrace, ResultUsage


class Reading(NamedTuple):
    tallies: dict[str, Tally]
    """Of the tree polls, by id."""
    greedy_answers: dict[str, FieldAnswer]
    usage: ResultUsage
    trace: dict[str, FieldTrace] | None


def average(readings: Sequence[Reading]) -> Reading:
    """Over orders of the options. With several, no field is greedy and none is traced."""
    first, *others = readings
    if not others:
        return first
    usage = ResultUsage(
        context_tokens=sum(reading.usage.context_tokens for reading in readings),
        scored_rows=sum(reading.usage.scored_rows for reading in readings),
        truncated_tokens=first.usage.truncated_tokens,
    )
    tallies = {id_: _average([r.tallies[id_] for r in readings]) for id_ in first.tallies}
    return first._replace(tallies=tallies, usage=usage)


def _average(tallies: list[Tally]) -> Tally:
    masses = [tally.label_mass for tally in tallies if tally.label_mass is not None]
    probabilities = np.mean([tally.probabilities for tally in tallies], axis=0).tolist()
    return Tally(probabilities, fmean(masses) if masses else None, tallies[0].num_nodes)
