import math

import pytest

from decision.calibration.compatibility import MismatchError
from decision.scoring.executor import LocalExecutor
from tests.support.calibration import SCHEMA, VERSION_1
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from treeserve_client.wire.errors import DecisionError
from treeserve_client.wire.profile import Profile

pytestmark = pytest.mark.anyio

CONTEXTS = [f"Ticket {n}" for n in range(20)]
NUM_PROBES = sum(len(spec.get("choices", ())) for spec in SCHEMA.values())


class DraftScorer(HashScorer):
    def next_logprobs(self, tokens):
        return super().next_logprobs([0, *tokens])


class BrokenScorer(HashScorer):
    async def score(self, *_):
        raise DecisionError("it broke")


@pytest.fixture
def cascade(decide):
    async def cascade(draft_scorer=None, draft_name="draft", **keys):
        draft = LocalExecutor(make_model(draft_name), draft_scorer or DraftScorer())
        return await decide(SCHEMA, CONTEXTS, draft=draft, **keys)

    return cascade


def weigh(result):
    return math.prod(field["probability"] for field in result["fields"].values())


async def test_only_what_the_draft_is_unsure_of_reaches_the_target(cascade, decide, scorer):
    drafts = (await cascade(cascade=0.0))["results"]
    assert not scorer.calls
    threshold = sorted(map(weigh, drafts))[7]
    response = await cascade(cascade=threshold)
    assert len(scorer.calls) == NUM_PROBES + 8
    assert list(response["weights"]) == ["target", "draft"]

    targets = (await decide(SCHEMA, CONTEXTS))["results"]
    assert response["results"] == [
        draft if weigh(draft) > threshold else target | {"answered_by": "target", "model": "hash"}
        for draft, target in zip(drafts, targets, strict=True)
    ]
    assert {(draft["answered_by"], draft["model"]) for draft in drafts} == {("draft", "draft")}


async def test_without_its_draft_a_cascade_has_the_targets_own_guarantee(cascade, decide):
    keys = {"calibration": Profile.load(VERSION_1), "coverage": 0.95, "max_error": 0.1}
    expected = [result["fields"] for result in (await decide(SCHEMA, CONTEXTS, **keys))["results"]]
    for response, cause in [
        (await cascade(BrokenScorer(), cascade=True, **keys), "it broke"),
        (await decide(SCHEMA, CONTEXTS, cascade=True, **keys), "none is configured"),
    ]:
        assert [result["fields"] for result in response["results"]] == expected
        assert {result["answered_by"] for result in response["results"]} == {"target"}
        assert response["warnings"][0].endswith(cause)


async def test_another_drafter_than_the_profiles_is_refused(cascade):
    with pytest.raises(MismatchError, match="the draft's model 'draft', not 'other'"):
        await cascade(draft_name="other", cascade=True, calibration=Profile.load(VERSION_1))
