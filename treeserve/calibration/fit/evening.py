"""Experts that take the values to be about equally common, so only labels may give them weight.

The constants were chosen on training rows.
"""

import numpy as np
from scipy.special import logit, softmax

from decision.calibration.correction import centre
from decision.schema.field import Field
from treeserve.calibration.fit.heads import fit_guesses, point_at_names
from treeserve.calibration.fit.linear import Expert, Inputs, Linear, deviate, measure_spread
from treeserve.calibration.fit.names import Names

# The logits of a row's first guess, for each standard deviation of the two sources.
_MODEL_WEIGHT, _NAME_WEIGHT = 0.8, 1.7
_TRUST_FACTOR, _MIN_TRUST, _MAX_TRUST = 3.3, 0.05, 0.9


def even_out(field: Field, logprobs: list[np.ndarray], has_lean: bool) -> list[Linear]:
    """For each variable. Flags, labels and ratings are seldom even, so only a lean justifies it."""
    if not has_lean and (field.is_boolean or field.label_counts or field.numbers):
        return [Linear(np.zeros(rows.shape[1]), 1) for rows in logprobs]
    if not field.label_counts:
        return [_divide_by_mean(*logprobs)]
    # Most labels apply to few rows, so each is brought to the mean of them all, not to a half.
    means = np.array([softmax(rows, axis=1)[:, 0].mean() for rows in logprobs]).clip(1e-9, 1 - 1e-9)
    return [Linear(np.array([shift, 0]), 1) for shift in logit(means.mean()) - logit(means)]


def self_train(names: Names, inputs: Inputs, evened: Linear) -> Expert | None:
    """Guesses each row's value from the names and the model, and fits a head to those guesses.

    The head counts for more the less sure the model is, and the more the names agree with it.
    None if they do not agree at all, as in a task that no embedder can do.
    """
    model, size = evened.predict(inputs), inputs.logprobs.shape[1]
    nearness = inputs.vectors @ point_at_names(names, size)
    correlation = np.mean(_standardise(nearness) * _standardise(model))
    doubt = 1 - softmax(model, axis=1).max(1).mean()
    if (trust := min(_MAX_TRUST, _TRUST_FACTOR * correlation * doubt)) < _MIN_TRUST:
        return None

    balanced = _divide_by_mean(inputs.logprobs).predict(inputs)
    guesses = _MODEL_WEIGHT * balanced / measure_spread(model) + _NAME_WEIGHT * _standardise(
        nearness
    )
    head = fit_guesses(names, inputs, softmax(guesses, axis=1))
    # The mix is as sharp as the model was, and says yes to a flag about as often.
    mix = (1 - trust) * _standardise(model) + trust * _standardise(head.unseen)
    sharpness = measure_spread(model) / measure_spread(mix)
    level = model.mean(0) * (1 if size == 2 else 1 - trust)
    on_model = sharpness * (1 - trust) / measure_spread(model)
    on_head = sharpness * trust / measure_spread(head.unseen)
    shift = level - on_model * model.mean(0) - on_head * head.unseen.mean(0)
    linear = evened * on_model + head.linear * on_head + Linear(shift)
    return Expert(linear, on_model * model + on_head * head.unseen + shift)


def _divide_by_mean(logprobs: np.ndarray) -> Linear:
    """As if the values were equally common."""
    return Linear(-centre(softmax(logprobs, axis=1).mean(0)), 1)


def _standardise(logits: np.ndarray) -> np.ndarray:
    return np.asarray(deviate(logits) / measure_spread(logits))
