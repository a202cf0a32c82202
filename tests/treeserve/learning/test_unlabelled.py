import numpy as np
import pytest
from scipy.special import softmax

from decision.schema.parse import parse_schema
from treeserve.learning.corrections import Evidence, learn

NUM_ROWS, WIDTH = 1500, 40


def draw(field, shares, model_skill, name_skill, has_lean=False):
    """A value's rows lie near one point, and its name only partly points there."""
    rng, size = np.random.default_rng(0), len(shares)
    labels = rng.choice(size, NUM_ROWS, p=shares)
    logits = model_skill * (
        np.eye(size)[labels] * model_skill + rng.standard_normal((NUM_ROWS, size))
    )
    probabilities = softmax(logits + np.log(shares), axis=1)
    vectors = 3 * np.eye(WIDTH)[labels] + rng.standard_normal((NUM_ROWS, WIDTH))
    names = name_skill * np.eye(WIDTH)[:size] + np.eye(WIDTH)[size : 2 * size]
    texts = [field.name] if field.is_boolean else field.keys
    evidence = Evidence(
        {field.id: probabilities},
        vectors,
        dict(zip(texts, names, strict=False)),
        [{}] * NUM_ROWS,
        has_lean,
    )
    corrections, unseen = learn([field], evidence)
    ours, model, nearest = (
        np.mean(own.argmax(1) == labels)
        for own in (unseen[field.id], probabilities, vectors @ names.T)
    )
    return corrections[field.id].method, ours, model, nearest


[TEAM, FLAG] = parse_schema({"team": {"choices": [*"abcdefgh"]}, "urgent": {"type": "boolean"}})


def test_names_and_a_weak_model_together_beat_either():
    method, ours, model, nearest = draw(TEAM, [1 / 8] * 8, 1.2, 0.7)
    assert method == "both"
    assert ours > max(model, nearest) + 0.1


def test_names_that_say_nothing_leave_the_model_alone():
    method, ours, model, _ = draw(TEAM, [1 / 8] * 8, 2, 0)
    assert (method, ours) == ("label bias", pytest.approx(model, abs=0.01))


def test_a_rare_flag_is_evened_out_only_if_the_prompt_has_a_lean():
    _, kept, model, _ = draw(FLAG, [0.05, 0.95], 1, 0)
    assert kept == model > draw(FLAG, [0.05, 0.95], 1, 0, has_lean=True)[1] + 0.1
