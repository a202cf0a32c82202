"""Seeded simulations of a fit without labels, marked on rows that it has not seen."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import softmax

from decision.calibration.correction import centre, unpack
from decision.schema.parse import parse_schema
from treeserve.calibration.fit.corrections import Observations, learn

NUM_NEW_ROWS, WIDTH = 2000, 32
# About the standard error of an accuracy on the new rows.
SAMPLING_ERROR = 0.01
SHARES = {
    "90-7-3": [0.9, 0.07, 0.03],
    "60-30-10": [0.6, 0.3, 0.1],
    "even": [1 / 8] * 8,
    "long tail": [0.67] + [0.03] * 11,
    "rare flag": [0.05, 0.95],
}
# From the log-likelihoods of a row's values, and the logs of their shares, to the logits.
MODELS = {
    "calibrated": lambda own, prior: own + prior,
    "ignorant of shares": lambda own, prior: own,
    "too sure": lambda own, prior: 3 * (own + prior),
    "too unsure": lambda own, prior: (own + prior) / 3,
    "leans to the first": lambda own, prior: own + prior + 2 * np.eye(len(prior))[0],
    "leans to the last": lambda own, prior: own + prior + 2 * np.eye(len(prior))[-1],
}


class Embedder(NamedTuple):
    """A value's rows lie `skill` along one axis, and its name only partly points there."""

    skill: float = 3
    name_skill: float = 0.7
    shared_error: float = 0
    """The correlation of its errors with the model's."""


EMBEDDERS = [Embedder(), Embedder(1.2), Embedder(name_skill=0), Embedder(0, shared_error=0.4)]


def simulate(shares, model, skill, embedder, num_rows, seed=0):
    """The accuracy with no profile, and with one. `embedder` may be None."""
    rng, size = np.random.default_rng(seed), len(shares)
    spec = {"type": "boolean"} if size == 2 else {"choices": [*"abcdefghijkl"[:size]]}
    [field] = parse_schema({"team": spec})
    labels = rng.choice(size, num_rows + NUM_NEW_ROWS, p=shares)
    own_errors, errors = rng.standard_normal((2, len(labels), WIDTH))
    embedder_skill, name_skill, shared = embedder or Embedder()
    own_errors = shared * errors + (1 - shared**2) ** 0.5 * own_errors
    likelihoods = skill * (skill * np.eye(size)[labels] + own_errors[:, :size])
    probabilities = softmax(model(likelihoods, np.log(shares)), axis=1)
    vectors = (embedder_skill * np.eye(WIDTH)[labels] + errors)[:, : WIDTH if embedder else 0]
    names = name_skill * np.eye(WIDTH)[:size] + np.eye(WIDTH)[size : 2 * size]
    by_name = dict(zip([field.name] if field.is_boolean else field.keys, names, strict=False))

    known = {field.id: probabilities[:num_rows]}
    evidence = Observations(known, vectors[:num_rows], by_name, [{}] * num_rows)
    own = learn([field], evidence).corrections[field.id]
    logits = own.scale * centre(probabilities) + own.bias
    if own.embedding:
        logits += vectors @ unpack(own.embedding).reshape(WIDTH, size)
    return [np.mean((own.argmax(1) == labels)[num_rows:]) for own in (probabilities, logits)]


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("model", MODELS)
def test_a_profile_is_no_worse_than_none(shares, model):
    for seed, case in enumerate(product([1, 2, 3], EMBEDDERS, [30, 500])):
        plain, ours = simulate(SHARES[shares], MODELS[model], *case, seed)
        assert ours >= plain - SAMPLING_ERROR, case


@pytest.mark.parametrize("model", MODELS)
def test_scores_alone_change_no_answer(model):
    plain, ours = simulate(SHARES["90-7-3"], MODELS[model], 1.5, None, 500)
    assert ours == plain


@pytest.mark.parametrize("shares", ["60-30-10", "even", "long tail"])
def test_a_good_embedder_mends_a_model_that_leans(shares):
    plain, ours = simulate(SHARES[shares], MODELS["leans to the last"], 2, Embedder(), 1000)
    assert 1 - ours < 0.7 * (1 - plain)


def test_a_model_that_gives_one_answer_is_left_alone():
    plain, ours = simulate(SHARES["90-7-3"], lambda own, prior: own + 50 * prior, 1, Embedder(), 50)
    assert ours == plain
