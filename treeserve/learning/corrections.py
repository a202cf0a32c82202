"""Every variable's correction: from the model's scores, the embedding or both."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from decision.calibration.correction import centre
from decision.calibration.profile import Correction, Method
from decision.errors import InvalidRequestError
from decision.schema.field import Field, list_variables
from treeserve.learning.blending import blend
from treeserve.learning.heads import fit_logistic, fit_prior, fit_prototypes
from treeserve.learning.linear import Expert, Inputs, Linear, cross_validate, measure_log_loss
from treeserve.learning.names import Names, arrange_names
from treeserve.learning.rescaling import fit_rescaling
from treeserve.learning.unlabelled import even_out, even_out_labels, self_train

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


class Learned(NamedTuple):
    corrections: dict[str, Correction]
    unseen: dict[str, np.ndarray]
    """By variable: each row's probabilities, from a fit that did not see its label."""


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
        known = {n: own[field.name] for n, own in enumerate(evidence.labels) if field.name in own}
        rows = np.array([*known] if len(known) >= MIN_FIT_ROWS else [], int)
        all_inputs = [_gather(variable, evidence) for variable in field.variables]
        logprobs = [inputs.logprobs for inputs in all_inputs]
        evened = even_out_labels(logprobs) if field.label_counts else [even_out(logprobs[0])]
        names = (
            arrange_names(field, evidence.names, evidence.vectors.shape[1])
            if evidence.vectors.size
            else None
        )
        for index, (variable, inputs) in enumerate(zip(field.variables, all_inputs, strict=True)):
            truths = [index not in known[n] if field.label_counts else min(known[n]) for n in rows]
            (linear, unseen), method = _choose(
                inputs,
                rows,
                np.array(truths, int),
                evened[index] if evidence.probabilities else None,
                names[index] if names else None,
                allow_matrix=len(variable.texts) ** 2 <= room,
            )
            logits = linear.predict(inputs)
            logits[rows] = unseen
            learned.unseen[variable.id] = softmax(logits, axis=1)
            learned.corrections[variable.id] = linear.to_correction(method)
            room -= 0 if linear.matrix is None else linear.matrix.size
    return learned


def _gather(variable: Field, evidence: Evidence) -> Inputs:
    if evidence.probabilities:
        return Inputs(centre(evidence.probabilities[variable.id]), evidence.vectors)
    return Inputs(np.zeros((len(evidence.vectors), len(variable.texts))), evidence.vectors)


def _choose(
    inputs: Inputs,
    rows: np.ndarray,
    labels: np.ndarray,
    evened: Linear | None,
    names: Names | None,
    allow_matrix: bool,
) -> _Choice:
    """`rows` have the `labels`. `evened` is None with no model, and `names` with no embedder."""
    labelled = inputs.take(rows)
    taught = self_train(names, inputs, evened) if names and evened else None
    if not len(rows):
        assert evened
        linear = taught or evened
        return _Choice(Expert(linear, linear.predict(labelled)), "both" if taught else "label bias")
    if names is None:
        return _Choice(*fit_rescaling(labelled, labels, allow_matrix))

    learners = partial(fit_logistic, names), partial(fit_prototypes, names), fit_prior
    heads = [cross_validate(learner, labelled, labels) for learner in learners]
    embedding = _Choice(blend(heads, labels), "embedding")
    if evened is None:
        return embedding
    model = _Choice(*fit_rescaling(labelled, labels, allow_matrix))
    others = [Expert(linear, linear.predict(labelled)) for linear in (evened, taught) if linear]
    both = _Choice(blend([*heads, model.expert, *others], labels), "both")

    def measure(choice: _Choice) -> float:
        return measure_log_loss(choice.expert.unseen, labels)[0] + _BLEND_COST * (choice is both)

    return min([embedding, model, both], key=measure)
