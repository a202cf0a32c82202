import numpy as np
import pytest
from scipy.special import softmax

from decision.calibration.correction import centre
from treeserve.calibration.fit.linear import Inputs
from treeserve.calibration.fit.rescaling import fit_rescaling


def fit(probabilities, labels, allow_matrix):
    inputs = Inputs(centre(probabilities), np.empty((len(labels), 0)))
    expert, method = fit_rescaling(inputs, labels, allow_matrix)
    return expert.linear.to_correction(method)


@pytest.mark.parametrize(
    ("distort", "allow_matrix", "methods"),
    [
        (lambda logits: 3 * logits, True, {"temperature", "bias"}),
        (lambda logits: logits + np.array([3, 0, 0, -1]), True, {"bias"}),
        (lambda logits: logits[:, [1, 0, 2, 3]], True, {"matrix"}),
        (lambda logits: logits[:, [1, 0, 2, 3]], False, {"temperature", "bias"}),
    ],
)
def test_cross_validation_finds_the_form_of_the_fault(distort, allow_matrix, methods):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((600, 4))
    labels = rng.multinomial(1, softmax(logits, axis=1)).argmax(1)
    assert fit(softmax(distort(logits), axis=1), labels, allow_matrix).method in methods


@pytest.mark.parametrize("row", [[1, 0, 0], [1 / 3] * 3])
def test_rows_that_are_all_alike_still_fit(row):
    correction = fit(np.array([row] * 12), np.full(12, 2), allow_matrix=True)
    assert np.isfinite([correction.scale, *correction.bias]).all()
