"""The ways to predict one variable: from the scores, the embedding, a hidden state, or a blend."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from treeserve.calibration.fit.blending import blend
from treeserve.calibration.fit.evening import self_train
from treeserve.calibration.fit.heads import fit_logistic, fit_prior, fit_prototypes
from treeserve.calibration.fit.linear import (
    Expert,
    Inputs,
    Learner,
    Linear,
    cross_validate,
    measure_log_loss,
)
from treeserve.calibration.fit.names import Names
from treeserve.calibration.fit.rescaling import fit_rescaling
from treeserve.calibration.fit.state_heads import fit_state_head
from treeserve.calibration.fit.unlabelled import add_embedding
from treeserve_client.wire.profile import Method

WHOLE = math.inf
"""The depth of what needs the model's scores."""
SOURCE_COST = 2
"""The summed log loss that a further source must save, as a blend gains a little by chance."""


class Problem(NamedTuple):
    inputs: Inputs
    rows: np.ndarray
    """Those that have labels, unless they are too few."""
    labels: np.ndarray
    evened: Linear | None
    """None without a language model."""
    names: Names | None
    """None without an embedder."""


class Candidate(NamedTuple):
    expert: Expert
    """With logits for every row, labelled or not."""
    method: Method
    depth: float = WHOLE
    """How many of the model's layers it needs."""
    loss: float = 0
    """Summed over the labelled rows, by cross-validation."""
    cost: float = 0
    """The same, with the cost of its sources."""


def list_candidates(problem: Problem, allow_matrix: bool) -> list[Candidate]:
    inputs, rows, labels, _, names = problem
    if not len(rows):
        if names and (expert := add_embedding(names, inputs)):
            return [Candidate(expert, "both")]
        unchanged = Linear(np.zeros(inputs.logprobs.shape[1]), 1)
        return [Candidate(Expert(unchanged, inputs.logprobs), "label bias")]
    candidates = []
    for (linear, unseen), method, depth, _, cost in _fit_to_labels(problem, allow_matrix):
        logits, loss = linear.predict(inputs), measure_log_loss(unseen, labels)[0]
        logits[rows] = unseen
        candidates.append(Candidate(Expert(linear, logits), method, depth, loss, loss + cost))
    return candidates


def _fit_to_labels(problem: Problem, allow_matrix: bool) -> list[Candidate]:
    """Their experts have logits only for the labelled rows.

    The scores get a regularised temperature, bias or matrix. The embedding gets a blend of logistic
    regression, each value's nearest mean, and the values' frequencies. A blend of the two adds fits
    that take the values to be equally common.
    """
    _, rows, labels, evened, names = problem
    inputs, candidates = problem.inputs.take(rows), []
    plain = inputs._replace(states={})  # so that no fold copies them
    learners: list[Learner] = [fit_prior]
    if names:
        learners = [partial(fit_logistic, names), partial(fit_prototypes, names), fit_prior]
    heads = [cross_validate(learner, plain, labels) for learner in learners]
    if names:
        candidates.append(Candidate(blend(heads, labels), "embedding", 0))
    if evened is None:
        return candidates

    model, method = fit_rescaling(plain, labels, allow_matrix)
    candidates.append(Candidate(model, method))
    experts = [*heads, model, Expert(evened, evened.predict(inputs))]
    if names:
        if taught := self_train(names, problem.inputs._replace(states={}), evened):
            experts.append(Expert(taught.linear, taught.unseen[rows]))
        candidates.append(Candidate(blend(experts, labels), "both", cost=SOURCE_COST))

    size, shallow = inputs.logprobs.shape[1], []
    for layer, states in inputs.states.items():
        head = fit_state_head(layer, states, labels, size)
        shallow.append((blended := blend([*heads, head], labels), head))
        candidates.append(Candidate(blended, "states", layer, cost=SOURCE_COST))
    if shallow:
        _, best = min(shallow, key=lambda pair: measure_log_loss(pair[0].unseen, labels)[0])
        candidates.append(
            Candidate(blend([*experts, best], labels), "states", cost=2 * SOURCE_COST)
        )
    return candidates
