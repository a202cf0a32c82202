"""What a request's `calibration`, guarantees and `permutations` do to its answers."""

import json
import re

import numpy as np
import pytest

from decision.schema.order import Order
from tests.support.calibration import SCHEMA, VERSION_1
from tests.support.schemas import ROOT
from tests.support.tokenizers import byte_level
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import DecisionRequest

pytestmark = pytest.mark.anyio

CONTEXTS = [f"Ticket {n}" for n in range(8)]


def edit(*path, value):
    *parents, key = path
    holder = data = json.loads(VERSION_1.read_text())
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    return data


async def test_a_version_1_profile_means_what_it_did(decide):
    keys = {"calibration": Profile.load(VERSION_1), "coverage": 0.95, "max_error": 0.1}
    [result] = (await decide(SCHEMA, **keys))["results"]
    found = {
        name: (field["value"], field["probability"], field["prediction_set"], field["abstain"])
        for name, field in result["fields"].items()
    }
    assert found == {
        "team": ("technical", pytest.approx(0.530891), ["technical", "shipping"], True),
        "urgent": (False, pytest.approx(0.872632), [False], False),
        "tags": ([], pytest.approx(0.5730197), ["app"], True),
    }


async def test_a_profile_adds_no_model_work(decide, scorer):
    plain = await decide(SCHEMA, prompt_version=1)
    corrected = await decide(SCHEMA, calibration=Profile.load(VERSION_1), top_probabilities=1)
    first, second = [(context, len(query.tree)) for context, query, _ in scorer.calls]
    assert first == second
    before, after = (response["results"][0]["fields"]["team"] for response in (plain, corrected))
    assert after["probabilities"] == {after["value"]: after["probability"]}
    assert after["probability"] != before["probability"]
    assert "abstain" not in after


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"schema": SCHEMA | {"urgent": {"type": "boolean", "description": "a"}}}, "another sch"),
        ({"instructions": "Be strict."}, "instructions '', not 'Be strict.'"),
        ({"layout": "question"}, "layout 'catalogue', not 'question'"),
        ({"permutations": 2}, "permutations 1, not 2"),
        ({"mode": "greedy"}, "calibration needs mode tree or auto"),
        ({"calibration": edit("target", "weights", "model", value="x")}, "target's model 'x'"),
        ({"calibration": edit("target", "weights", "revision", value="2")}, "revision '2', not"),
        ({"calibration": edit("target", "weights", "quantization", value="fp8")}, "'fp8'"),
        ({"calibration": edit("setup", "prompt_version", value=9)}, "prompt_version"),
        ({"calibration": edit("target", "corrections", "urgent", "bias", value=[])}, "'urgent'"),
        ({"max_error": 0.001}, "needs 2,995 held-out labelled rows, and the .* has 80"),
        ({"coverage": 0.99}, "coverage 0.99 needs 99 held-out"),
    ],
)
async def test_a_request_that_its_profile_does_not_fit_is_refused(decide, scorer, keys, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await decide(**{"schema": SCHEMA, "calibration": Profile.load(VERSION_1)} | keys)
    assert not scorer.calls


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"coverage": 0.9}, "need a calibration profile"),
        (
            {"calibration": edit("version", value=1), "max_error": 0.1, "confidence": 0.001},
            "confidence: must be at least 0.1",
        ),
        ({"permutations": 17}, "permutations"),
        ({"permutations": 2, "trace": True}, "trace is for one order"),
        ({"cascade": True}, "cascade needs a threshold"),
        ({"calibration": edit("version", value=3)}, "has version 3; this treeserve reads 1 and 2"),
        ({"calibration": edit("target", "holdout", "decision", "are_right", value=[])}, "long"),
        ({"calibration": edit("target", "corrections", "team", "matrix", value=[[1]])}, "square"),
        (
            {"calibration": edit("cascade", value=None), "cascade": True, "max_error": 0.1},
            "calibrated together",
        ),
        (
            {"calibration": edit("version", value=1), "cascade": 0.5, "coverage": 0.9},
            "calibrated together",
        ),
    ],
)
def test_keys_that_make_no_sense_are_refused(keys, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        DecisionRequest.from_data({"schema": SCHEMA, "contexts": ["a"]} | keys)


async def test_a_field_without_labels_promises_nothing_and_says_so(decide):
    none = {"probabilities": [], "are_right": [], "truths": []}
    profile = edit("target", "holdout", "fields", "team", value=none)
    response = await decide(SCHEMA, CONTEXTS, calibration=profile, coverage=0.9, max_error=0.2)
    teams = [result["fields"]["team"] for result in response["results"]]
    assert all(team["abstain"] and len(team["prediction_set"]) == 4 for team in teams)
    assert [warning.rpartition(", so ")[2] for warning in response["warnings"]] == [
        "its sets hold every value.",
        "it always abstains.",
    ]


@pytest.mark.parametrize("total", [2, 4, 8])
def test_each_option_has_the_same_mean_place(total):
    places = [np.argsort(Order(n, total).arrange(range(8))) for n in range(total)]
    assert len(set(map(tuple, places))) == total
    assert set(np.mean(places, axis=0)) == {3.5}


@pytest.mark.parametrize("prompt", [{"prompt_version": 1}, {"layout": "question"}], ids=str)
async def test_two_permutations_are_the_mean_of_an_order_and_its_reverse(decide, prompt):
    async def score(choices, **keys):
        response = await decide({"team": {"choices": choices}}, **prompt, **keys)
        return response["results"][0]["fields"]["team"]["probabilities"]

    choices = ["time", "timer", "billing"]
    forward, backward = await score(choices), await score(choices[::-1])
    assert forward != pytest.approx(backward)
    averaged = await score(choices, permutations=2)
    assert list(averaged) == choices
    assert averaged == pytest.approx({key: (forward[key] + backward[key]) / 2 for key in choices})


async def test_numbers_are_listed_in_their_own_order(decide, scorer):
    schema = {"stars": {"type": "integer", "minimum": 1, "maximum": 3}}
    await decide(schema, permutations=2, prompt_version=1)
    assert all("1, 2, 3" in byte_level().decode(list(context)) for context, *_ in scorer.calls)


async def test_the_manuals_recipe_asks_for_the_error_of_whole_rows(decide):
    recipe = (ROOT / "docs/calibration.md").read_text().split("\n## ")[1]
    uses = re.findall(r".*max.error[ =]0.*", recipe)
    assert len(uses) == 3
    assert all(re.search(r'error.scope[ =]"?decision', use) for use in uses)

    keys = {"calibration": Profile.load(VERSION_1), "max_error": 0.2, "error_scope": "decision"}
    for result in (await decide(SCHEMA, CONTEXTS, **keys))["results"]:
        assert len({field["abstain"] for field in result["fields"].values()}) == 1
