import pytest

from decision import DecisionRequest
from decision.decider import Decider
from decision.limits import Limits
from tests.support.scorer import HashScorer, make_model


@pytest.fixture
def scorer():
    return HashScorer()


@pytest.fixture
def decide(scorer):
    """Takes a request's keys, and gives the response as JSON."""

    async def decide(schema, contexts=("Charged twice.",), *, limits=None, **options):
        decider = Decider(make_model(), scorer, limits or Limits())
        request = DecisionRequest(schema=schema, contexts=list(contexts), **options)
        return (await decider.decide(request)).model_dump(mode="json")

    return decide
