"""How a drafter that runs ahead spends the target's step."""

import numpy as np
import pytest

from speculative.drafter.rounds import RunAhead
from speculative.drafter.sequence import OpenSequence
from speculative.protocol import DraftRequest, Sampling
from tests.support.scripted import ScriptedModel, following


@pytest.mark.parametrize(
    ("step_s", "num_passes", "has_corrections"),
    [(100, 7, True), (5, 4, True), (3, 2, True), (2.3, 2, False), (0.5, 2, False)],
)
def test_it_fits_its_passes_and_then_its_corrections(step_s, num_passes, has_corrections):
    model = ScriptedModel(following([]))
    model.pass_s, run_ahead = 1.0, RunAhead(model)

    def draft(step_s):
        request = DraftRequest("", np.arange(3), Sampling(0, 0), 6, 512)
        run_ahead.draft({OpenSequence(request, runs_ahead=True): 6}, step_s)
        return model.rollouts[-1]

    for rest_s in (0.4, 1000, 0.4):  # with one stall
        run_ahead.end_round(draft(100)[1] + rest_s)
    branches, depth = draft(step_s)
    assert (depth, len(branches) > 1) == (num_passes, has_corrections)
