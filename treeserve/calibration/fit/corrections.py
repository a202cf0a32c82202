"""Every variable's correction: from the model's scores, the embedding or both."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from decision.calibration.correction import centre
from decision.schema.field import Field, list_variables
from treeserve.calibration.fit.blending import blend
from treeserve.calibration.fit.evening import even_out, self_train
from treeserve.calibration.fit.heads import fit_logistic, fit_prior, fit_prototypes
from treeserve.calibration.fit.linear import (
    Expert,
    Inputs,
    Linear,
    cross_validate,
    measure_log_loss,
)
from treeserve.calibration.fit.names import Names, arrange_names
from treeserve.calibration.fit.rescaling import fit_rescaling
from treeserve.calibration.fit.unlabelled import add_embedding
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Correction, Method

MIN_FIT_ROWS = 10
# Every request carries these weights.
_MAX_MATRIX_WEIGHTS, _MAX_HEAD_WEIGHTS = 256**2, 2**19
# The summed log loss that both sources must save, as a blend's weights gain a little by chance.
_BLEND_COST = 2


@dataclass(frozen=True)
class Evidence:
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


class Learned(NamedTuple):
    corrections: dict[str, Correction]
    unseen: dict[str, np.ndarray]
    """By variable: each row's probabilities, from a fit that did not see its label."""


class _Problem(NamedTuple):
    """Of one variable."""

    inputs: Inputs
    rows: np.ndarray
    """Those that have labels, unless they are too few."""
    labels: np.ndarray
    evened: Linear | None
    """None without a language model."""
    names: Names | None
    """None without an embedder."""


class _Choice(NamedTuple):
    expert: Expert
    method: Method


def check_room_for_heads(fields: Sequence[Field], width: int) -> None:
    num_values = sum(len(variable.texts) for variable in list_variables(fields))
    if num_values > (limit := _MAX_HEAD_WEIGHTS // width):
        raise InvalidRequestError(
            f"the schema has {num_values:,} values, and a profile can embed {limit:,}"
        )


def learn(fields: Sequence[Field], evidence: Evidence) -> Learned:
    learned, room = Learned({}, {}), _MAX_MATRIX_WEIGHTS
    for field in fields:
        for variable, problem in zip(field.variables, _pose(field, evidence), strict=True):
            (linear, unseen), method = _choose(problem, len(variable.texts) ** 2 <= room)
            learned.unseen[variable.id] = softmax(unseen, axis=1)
            learned.corrections[variable.id] = linear.to_correction(method)
            room -= 0 if linear.matrix is None else linear.matrix.size
    return learned


def _pose(field: Field, evidence: Evidence) -> Iterator[_Problem]:
    """For each of its variables."""
    known = {n: own[field.name] for n, own in enumerate(evidence.labels) if field.name in own}
    rows = np.array([*known] if len(known) >= MIN_FIT_ROWS else [], int)
    (num_rows, width), scores = evidence.vectors.shape, evidence.probabilities
    logprobs = [
        centre(scores[v.id]) if scores else np.zeros((num_rows, len(v.texts)))
        for v in field.variables
    ]
    evened = even_out(field, logprobs, evidence.has_lean) if scores else None
    names = arrange_names(field, evidence.names, width) if width else None
    for index, own in enumerate(logprobs):
        labels = [index not in known[n] if field.label_counts else min(known[n]) for n in rows]
        yield _Problem(
            Inputs(own, evidence.vectors),
            rows,
            np.array(labels, int),
            evened[index] if evened else None,
            names[index] if names else None,
        )


def _choose(problem: _Problem, allow_matrix: bool) -> _Choice:
    """Its expert has logits for every row, labelled or not."""
    inputs, rows, _, _, names = problem
    if len(rows):
        (linear, unseen), method = _choose_by_labels(problem, allow_matrix)
        logits = linear.predict(inputs)
        logits[rows] = unseen
        return _Choice(Expert(linear, logits), method)
    if names and (expert := add_embedding(names, inputs)):
        return _Choice(expert, "both")
    unchanged = Linear(np.zeros(inputs.logprobs.shape[1]), 1)
    return _Choice(Expert(unchanged, inputs.logprobs), "label bias")


def _choose_by_labels(problem: _Problem, allow_matrix: bool) -> _Choice:
    """The lowest cross-validated log loss among three.

    The model's scores get a regularised temperature, bias or matrix. The embedding gets a blend of
    logistic regression, each value's nearest mean, and the values' frequencies. Both together
    blend all of those with two fits that take the values to be equally common.
    """
    _, rows, labels, evened, names = problem
    inputs = problem.inputs.take(rows)
    if names is None:
        return _Choice(*fit_rescaling(inputs, labels, allow_matrix))
    learners = partial(fit_logistic, names), partial(fit_prototypes, names), fit_prior
    heads = [cross_validate(learner, inputs, labels) for learner in learners]
    embedding = _Choice(blend(heads, labels), "embedding")
    if evened is None:
        return embedding
    model = _Choice(*fit_rescaling(inputs, labels, allow_matrix))
    experts = [*heads, model.expert, Expert(evened, evened.predict(inputs))]
    if taught := self_train(names, problem.inputs, evened):
        experts.append(Expert(taught.linear, taught.unseen[rows]))
    both = _Choice(blend(experts, labels), "both")

    def measure(choice: _Choice) -> float:
        return measure_log_loss(choice.expert.unseen, labels)[0] + _BLEND_COST * (choice is both)

    return min([embedding, model, both], key=measure)
