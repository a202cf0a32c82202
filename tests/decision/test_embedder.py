"""Requests whose profile uses the embedder."""

import asyncio
import json
import re
from pathlib import Path

import numpy as np
import pytest

from decision import pipeline
from decision.calibration.correction import pack
from decision.scoring.executor import LocalExecutor
from tests.support.calibration import make_setup
from tests.support.hashes import HashEmbedder
from tests.support.scorer import make_model
from treeserve_client.wire.errors import DecisionError, InvalidRequestError, UnavailableError
from treeserve_client.wire.limits import MAX_EMBEDDED_CHARACTERS, Limits
from treeserve_client.wire.profile import (
    Cascade,
    Correction,
    EmbeddingSpace,
    FieldOutcomes,
    Holdout,
    Outcomes,
    Profile,
    Stage,
)
from treeserve_client.wire.request import DecisionRequest

pytestmark = pytest.mark.anyio

SCHEMA = {"team": {"choices": ["refund", "crash"]}}
SURE, UNSURE = ["refund", "crash"], ["refund crash", "crash refund"]
NAMES = asyncio.run(HashEmbedder().embed(SURE))
HEAD = 6 * np.linalg.pinv(NAMES.vectors)
BY_EMBEDDING = Correction(method="embedding", scale=0.0, bias=[0.0, 0.0], embedding=pack(HEAD))
BY_BOTH = BY_EMBEDDING.model_copy(update={"method": "both", "scale": 1.0})
BY_MODEL = Correction(method="temperature", bias=[0.0, 0.0])


def hold_out(is_right):
    outcomes = {"probabilities": [0.5] * 40, "are_right": [is_right] * 40}
    fields = {"team": FieldOutcomes(**outcomes, truths=[0.5] * 40)}
    return Holdout(fields=fields, decision=Outcomes(**outcomes))


def make_profile(correction=BY_BOTH, **keys):
    """Its target's held-out rows are all wrong, and its cascade's all right."""
    return Profile(
        version=2,
        setup=make_setup(SCHEMA, **keys),
        data_digest="",
        target=Stage(
            weights=make_model().weights, corrections={"team": correction}, holdout=hold_out(False)
        ),
        cascade=Cascade(
            role="embedder",
            weights=NAMES.weights,
            corrections={"team": BY_EMBEDDING},
            holdout=hold_out(True),
            threshold=0.9,
            agreement=0.9,
        ),
        embedder=EmbeddingSpace(weights=NAMES.weights, mean=pack(NAMES.vectors[0])),
    )


class SleepingTarget:
    async def get_model(self):
        raise AssertionError("the target was woken")


class DeadEmbedder:
    async def embed(self, texts, prompt):
        raise UnavailableError("none is up")


@pytest.fixture
def decide(scorer):
    async def decide(contexts, profile, *, target=None, embedder=HashEmbedder, limits=None, **keys):
        body = {"schema": SCHEMA, "contexts": contexts, "calibration": profile} | keys
        target = target or LocalExecutor(make_model(), scorer)
        request, limits = DecisionRequest.from_data(body), limits or Limits()
        return await pipeline.decide(request, target, None, limits, None, embedder and embedder())

    return decide


def list_odds(response):
    chances = [result.fields["team"].probabilities for result in response.results]
    return np.log([own["refund"] / own["crash"] for own in chances])


async def test_the_embedding_adds_to_the_models_log_odds(decide):
    both, model = [await decide(SURE, make_profile(own)) for own in (BY_BOTH, BY_MODEL)]
    assert list_odds(both) - list_odds(model) == pytest.approx([6, -6], abs=0.01)
    assert (set(both.weights), set(model.weights)) == ({"target", "embedder"}, {"target"})
    assert both.results[0].similarity == pytest.approx(1, abs=0.01)
    assert both.results[0].answered_by is None


async def test_only_what_the_embedder_is_unsure_of_reaches_the_target(decide, scorer):
    contexts = [SURE[0], *UNSURE, SURE[1]]
    response = await decide(contexts, make_profile(), cascade=True)
    assert len(scorer.calls) == 2
    assert [(r.answered_by, r.model) for r in response.results] == [
        ("embedder", "words"),
        *[("target", "hash")] * 2,
        ("embedder", "words"),
    ]
    alone = await decide(contexts, make_profile())
    assert list_odds(response)[1:3] == pytest.approx(list_odds(alone)[1:3])
    assert list_odds(response)[::3] == pytest.approx([6, -6], abs=0.01)


@pytest.mark.parametrize(
    ("contexts", "correction", "cascade"),
    [(SURE, BY_BOTH, True), (UNSURE, BY_BOTH, 0.0), (UNSURE, BY_EMBEDDING, False)],
)
async def test_the_target_sleeps_unless_a_context_needs_it(decide, contexts, correction, cascade):
    keys = {"target": SleepingTarget(), "cascade": cascade, "on_error": "item"}
    response = await decide([*contexts, "  "], make_profile(correction), **keys)
    assert {result.answered_by for result in response.results[:2]} == {"embedder"}
    assert response.results[2].error.message == "contexts[2] is empty"
    assert (response.model, response.usage.scored_rows) == ("words", 0)


async def test_a_long_text_that_the_embedder_answers_is_no_error_of_the_target(decide):
    response = await decide(["refund " * 2000, UNSURE[0]], make_profile(), cascade=True)
    assert [result.answered_by for result in response.results] == ["embedder", "target"]


async def test_past_the_embedders_limit_a_text_fails_or_is_cut_as_asked(decide):
    padding = " " * MAX_EMBEDDED_CHARACTERS
    contexts = [f"refund{padding}crash", "crash"]
    long, short = (await decide(contexts, make_profile(BY_EMBEDDING), on_error="item")).results
    assert "the embedder reads 262,144; shorten it or set truncate" in long.error.message
    assert short.usage.truncated_tokens is None

    for keep, log_odds in {"head": 1, "tail": -1, "ends": 0}.items():
        response = await decide(contexts, make_profile(BY_EMBEDDING, truncate=keep), truncate=keep)
        assert list_odds(response)[0] == pytest.approx(6 * log_odds, abs=1)
        assert [result.usage.truncated_tokens for result in response.results] == [1, 0]


async def test_both_stages_abstain_by_the_outcomes_of_the_whole_cascade(decide):
    for cascade in (True, False):
        response = await decide(SURE + UNSURE, make_profile(), cascade=cascade, max_error=0.1)
        assert {result.fields["team"].abstain for result in response.results} == {not cascade}


@pytest.mark.parametrize(
    ("embedder", "code", "cause"),
    [(None, 400, "has no embedder"), (DeadEmbedder, 503, "none is up")],
)
async def test_without_the_embedder_only_what_needs_it_fails(decide, embedder, code, cause):
    with pytest.raises(DecisionError, match=f"needs the embedder words: .*{cause}") as failure:
        await decide(SURE, make_profile(), embedder=embedder, target=SleepingTarget())
    assert failure.value.code == code

    keys = {"embedder": embedder, "cascade": True, "max_error": 0.1}
    response = await decide(SURE, make_profile(BY_MODEL), **keys)
    assert {(r.answered_by, r.fields["team"].abstain) for r in response.results} == {
        ("target", True)
    }
    assert re.fullmatch(
        f"cascade: the target answered .* embedder: .*{cause}", response.warnings[0]
    )


async def test_limits_and_other_weights_are_refused_before_the_target_wakes(decide):
    keys = {"target": SleepingTarget(), "cascade": True}
    with pytest.raises(InvalidRequestError, match="the embedder's model 'words', not 'other'"):
        await decide(SURE, make_profile(), embedder=lambda: HashEmbedder("other"), **keys)
    with pytest.raises(InvalidRequestError, match="would return 6 values"):
        await decide(SURE, make_profile(), limits=Limits(max_returned_values=5), **keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"truncate": "head"}, "truncate None, not 'head'"),
        ({"layout": "question", "truncate": "tail"}, "'question'; with truncate None"),
        ({"schema": {"team": {"choices": ["refund", "bug"]}}}, "the values of 'team' changed$"),
        ({"schema": {"team": SCHEMA["team"] | {"description": "a"}}}, "the description of 'team'"),
        ({"schema": {"team": {"choices": {"refund": "a", "crash": None}}}}, ": the values' desc"),
        ({"schema": {"kind": SCHEMA["team"]}}, "'kind' is new, 'team' is missing"),
    ],
)
async def test_a_profile_that_no_longer_matches_names_what_changed(decide, keys, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await decide(SURE, make_profile(), target=SleepingTarget(), **keys)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (pack(HEAD), pack(HEAD[1:]), "does not fit the embedder"),
        (pack(HEAD), "not base64", "embedding"),
        (pack(HEAD), "AA==", "must be 16-bit numbers"),
        ('"method": "embedding"', '"method": "both"', "must all have the method embedding"),
    ],
    ids=["size", "alphabet", "odd", "method"],
)
async def test_a_damaged_profile_is_refused(decide, old, new, cause):
    damaged = json.loads(json.dumps(make_profile().model_dump()).replace(old, new))
    with pytest.raises(InvalidRequestError, match=cause):
        await decide(SURE, damaged)


def test_a_version_1_profile_is_written_as_it_was_read():
    path = Path(__file__).parents[1] / "release/79aa80d/profile.json"
    assert Profile.load(path).model_dump() == json.loads(path.read_text())
