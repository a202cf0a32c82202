import pytest

from decision import DecisionRequest
from decision.compiler import Compiler
from decision.decider import Decider
from decision.dialect import Dialect
from decision.limits import Limits
from tests.support.scorer import HashScorer
from tests.support.tokenizers import byte_level


@pytest.fixture
def scorer():
    return HashScorer()


@pytest.fixture
def decide(scorer):
    """Takes a request's keys, and gives the response as JSON."""

    async def decide(schema, contexts=("Charged twice.",), *, limits=None, **options):
        compiler = Compiler(Dialect.of(byte_level(), scorer.max_tokens))
        decider = Decider("hash", scorer, compiler, limits or Limits())
        request = DecisionRequest(schema=schema, contexts=list(contexts), **options)
        return (await decider.decide(request)).model_dump(mode="json")

    return decide
