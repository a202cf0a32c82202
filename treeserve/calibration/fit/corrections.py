"""Every variable's correction, and how many of the model's layers they need together."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from decision.calibration.correction import centre
from decision.schema.field import Field, list_variables
from treeserve.calibration.fit.candidates import (
    SOURCE_COST,
    WHOLE,
    Candidate,
    Problem,
    list_candidates,
)
from treeserve.calibration.fit.evening import even_out
from treeserve.calibration.fit.linear import Inputs
from treeserve.calibration.fit.names import arrange_names
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Correction

MIN_FIT_ROWS = 10
# Every request carries these weights.
_MAX_MATRIX_WEIGHTS, _MAX_HEAD_WEIGHTS = 256**2, 2**19


@dataclass(frozen=True)
class Observations:
    """What is known of some rows, which are in random order."""

    probabilities: Mapping[str, np.ndarray] | None
    """A language model's, by variable."""
    vectors: np.ndarray
    """With no columns if there is no embedder."""
    names: Mapping[str, np.ndarray]
    """The embedding of each of `list_name_texts`."""
    labels: Sequence[Mapping[str, Collection[int]]]
    """By field: the indices of the values that apply."""
    has_lean: bool = True
    """Whether the prompt left the model's lean in its probabilities."""
    read_states: Callable[[int], Mapping[int, np.ndarray]] = lambda _: {}
    """Gives the hidden states of the variable with this index, by layer."""


class Depth(NamedTuple):
    """How the best corrections do that need no more than so many layers, by cross-validation."""

    num_layers: float
    accuracy: float
    log_loss: float
    is_chosen: bool


class Learned(NamedTuple):
    corrections: dict[str, Correction]
    unseen: dict[str, np.ndarray]
    """By variable: each row's probabilities, from a fit that did not see its label."""
    depths: list[Depth]
    """Empty unless there were several to choose from."""


def check_room_for_heads(fields: Sequence[Field], width: int) -> None:
    num_values = sum(len(variable.texts) for variable in list_variables(fields))
    if num_values > (limit := _MAX_HEAD_WEIGHTS // width):
        raise InvalidRequestError(
            f"the schema has {num_values:,} values, and a profile can embed {limit:,}"
        )


def learn(fields: Sequence[Field], evidence: Observations, max_depth: float = WHOLE) -> Learned:
    """It takes the fewest layers that do about as well as `max_depth` would."""
    variables, room = list_variables(fields), _MAX_MATRIX_WEIGHTS
    by_variable, truths = [], []
    for variable, problem in zip(variables, _pose(fields, evidence), strict=True):
        by_variable.append(candidates := list_candidates(problem, len(variable.texts) ** 2 <= room))
        truths.append((problem.rows, problem.labels))
        matrix = _find_best(candidates, WHOLE).expert.linear.matrix
        room -= 0 if matrix is None else matrix.size

    least = max((min(own.depth for own in candidates) for candidates in by_variable), default=0)
    offered = {candidate.depth for candidates in by_variable for candidate in candidates} or {0}
    if least > max_depth:
        raise InvalidRequestError(
            f"stopping at layer {max_depth:,} needs {MIN_FIT_ROWS} labels of every field, beside"
            " those that are held out"
        )
    depths = sorted(depth for depth in offered if depth >= least)
    best = {
        depth: [_find_best(candidates, depth) for candidates in by_variable] for depth in depths
    }
    costs = {d: sum(candidate.cost for candidate in best[d]) for d in depths if d <= max_depth}
    # Doing without the model is a larger step, which each variable must choose for itself.
    enough = min(costs.values()) + SOURCE_COST * len(variables)
    chosen = next(
        depth for depth, cost in costs.items() if cost <= (enough if depth else min(costs.values()))
    )

    learned = Learned({}, {}, [])
    for variable, ((linear, unseen), method, *_) in zip(variables, best[chosen], strict=True):
        learned.unseen[variable.id] = softmax(unseen, axis=1)
        learned.corrections[variable.id] = linear.to_correction(method)
    if offered - {0, WHOLE} and len(depths) > 1:
        learned.depths.extend(Depth(d, *_measure(best[d], truths), d == chosen) for d in depths)
    return learned


def _find_best(candidates: Sequence[Candidate], max_depth: float) -> Candidate:
    return min((own for own in candidates if own.depth <= max_depth), key=lambda own: own.cost)


def _measure(
    candidates: Sequence[Candidate], truths: Sequence[tuple[np.ndarray, np.ndarray]]
) -> tuple[float, float]:
    """The accuracy and the log loss, over all variables' labels."""
    pairs = zip(candidates, truths, strict=True)
    are_right = np.concatenate([own.expert.unseen[rows].argmax(1) == y for own, (rows, y) in pairs])
    return float(are_right.mean()), sum(own.loss for own in candidates) / len(are_right)


def _pose(fields: Sequence[Field], evidence: Observations) -> Iterator[Problem]:
    """For each variable."""
    (num_rows, width), scores, number = evidence.vectors.shape, evidence.probabilities, 0
    for field in fields:
        known = {n: own[field.name] for n, own in enumerate(evidence.labels) if field.name in own}
        rows = np.array([*known] if len(known) >= MIN_FIT_ROWS else [], int)
        logprobs = [
            centre(scores[v.id]) if scores else np.zeros((num_rows, len(v.texts)))
            for v in field.variables
        ]
        evened = even_out(field, logprobs, evidence.has_lean) if scores else None
        names = arrange_names(field, evidence.names, width) if width else None
        for index, own in enumerate(logprobs):
            labels = [index not in known[n] if field.label_counts else min(known[n]) for n in rows]
            yield Problem(
                Inputs(own, evidence.vectors, evidence.read_states(number)),
                rows,
                np.array(labels, int),
                evened[index] if evened else None,
                names[index] if names else None,
            )
            number += 1
