"""What `evaluate` measures is what the server would answer."""

import pandas as pd
import pytest

import treeserve
from decision.pipeline import decide, describe
from decision.scoring.executor import LocalExecutor
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder, HashScorer
from tests.support.schemas import DEPENDENT
from tests.support.scorer import make_model
from tests.support.topics import SCHEMA as TEAM
from tests.support.topics import draw_rows
from treeserve import Client, UnavailableError
from treeserve.calibration.answering import Answerer
from treeserve.calibration.study import Study

# No label teaches the dependent fields, so they need the model's scores.
SCHEMA = TEAM | {name: DEPENDENT[name] for name in ("category", "topic")}
FIT, NEW = (
    pd.DataFrame(draw_rows(count, seed, vague=0.3), columns=["text", "team"])
    for seed, count in enumerate([80, 30])
)


class Drafter(LocalExecutor):
    """It is asleep for some calls, and dies after some shards."""

    num_asleep, num_shards_left = 0, float("inf")

    async def get_model(self):
        if self.num_asleep:
            self.num_asleep -= 1
            raise UnavailableError("none is up")
        return await super().get_model()

    async def score(self, *arguments):
        self.num_shards_left -= 1
        if self.num_shards_left < 0:
            raise UnavailableError("it died")
        return await super().score(*arguments)


class NoisyScorer(HashScorer):
    def next_logprobs(self, tokens):
        return super().next_logprobs(tokens) + 0.3 * super().next_logprobs([*tokens, 0])


class CascadeService(HashService):
    def __init__(self):
        super().__init__(HashEmbedder())
        self.target = LocalExecutor(self.model, self.scorer)
        self.drafter = Drafter(make_model("small"), NoisyScorer())

    async def decide(self, request):
        return await decide(request, self.target, self.drafter, embedder=self.embedder)

    async def describe(self, task):
        return await describe(task, self.target, self.drafter, self.embedder)


@pytest.fixture(scope="module")
def service():
    return CascadeService()


@pytest.fixture(scope="module")
def client(service):
    with serving_hashes(service) as url, Client(url, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def profiles(client):
    """By the first stage of their cascade."""
    return {
        role: treeserve.calibrate(
            client, SCHEMA, FIT, agreement=0.9, embedder=role == "embedder", cache=False
        )
        for role in ("embedder", "draft")
    }


def answer(client, **options):
    study = Study(client, SCHEMA, NEW, options)
    return [*client.call(Answerer(study).answer, study.dataset.rows).values()]


def to_data(fields):
    """Without what tells only of the scoring."""
    return {n: own.model_dump(exclude={"scored_nodes", "label_mass"}) for n, own in fields.items()}


@pytest.mark.filterwarnings("ignore:field")
@pytest.mark.parametrize(
    ("first", "options"),
    [
        (None, {}),
        (None, {"cascade": 0.2}),
        ("embedder", {}),
        ("embedder", {"max_error": 0.3, "coverage": 0.8}),
        ("embedder", {"cascade": True}),
        ("draft", {"cascade": True}),
        ("draft", {"cascade": True, "max_error": 0.3}),
    ],
)
def test_its_answers_are_the_servers_own(client, service, profiles, monkeypatch, first, options):
    monkeypatch.setattr("treeserve.calibration.answering.MAX_CONTEXTS", 16)  # for two chunks
    options = options | {"calibration": profiles.get(first)}
    served = client.decide(SCHEMA, NEW.text, **options)
    results = answer(client, **options)
    assert [to_data(own.fields) for own in results] == [to_data(own.fields) for own in served]
    assert [own.model for own in results] == [own.model for own in served]
    if "cascade" in options:
        assert len({own.answered_by for own in results}) == 2

    service.scorer.calls.clear(), service.drafter.scorer.calls.clear()
    assert answer(client, **options) == results
    assert service.scorer.calls == service.drafter.scorer.calls == []


def test_a_drafter_that_sleeps_is_waited_for(client, service, profiles, monkeypatch):
    monkeypatch.setattr(service.drafter, "num_asleep", 1)
    report = treeserve.evaluate(client, SCHEMA, NEW, calibration=profiles["draft"], cascade=True)
    assert (report.warnings, service.drafter.num_asleep) == ([], 0)
    assert report.escalated < 1


def test_a_drafter_that_dies_stops_calibration_but_not_evaluation(
    client, service, profiles, monkeypatch
):
    monkeypatch.setattr(service.drafter, "num_shards_left", 1)
    report = treeserve.evaluate(client, SCHEMA, NEW, calibration=profiles["draft"], cascade=True)
    assert report.warnings == ["cascade: the target answered every context. The drafter: it died"]
    assert report.escalated == 1
    with pytest.raises(UnavailableError, match="The drafter: it died"):
        treeserve.calibrate(client, SCHEMA, FIT, agreement=0.6, embedder=False)


def test_what_was_scored_before_a_fault_is_kept(client, service):
    def interrupt(num_done, _):
        if num_done > 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        treeserve.evaluate(client, SCHEMA, NEW, progress=interrupt)
    counts = []
    treeserve.evaluate(client, SCHEMA, NEW, progress=lambda num_done, _: counts.append(num_done))
    assert counts[0] == 6
