import pytest

from decision import pipeline
from decision.scoring.executor import LocalExecutor
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from treeserve_client.wire.limits import Limits
from treeserve_client.wire.request import DecisionRequest


@pytest.fixture
def scorer():
    return HashScorer()


@pytest.fixture
def decide(scorer):
    """Takes a request's keys, and gives the response as JSON."""

    async def decide(schema, contexts=("Charged twice.",), *, limits=None, draft=None, **options):
        target = LocalExecutor(make_model(), scorer)
        request = DecisionRequest(schema=schema, contexts=list(contexts), **options)
        response = await pipeline.decide(request, target, draft, limits or Limits())
        return response.model_dump(mode="json")

    return decide
