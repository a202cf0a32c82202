"""Profiles that learn from a made-up model's hidden states, through the real routes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import treeserve
from decision.calibration.correction import unpack
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashScorer
from tests.support.schemas import DEPENDENT
from tests.support.tokenizers import byte_level
from tests.support.topics import SCHEMA, WORDS, draw_rows
from treeserve import Client, InvalidRequestError, Profile
from treeserve.calibration.fit.linear import Inputs
from treeserve.calibration.fit.state_heads import fit_state_head
from treeserve_client.wire.response import StateShape

SHAPE = StateShape(num_layers=6, width=16, stops_early=True)
FIT, NEW = (
    pd.DataFrame(draw_rows(count, seed), columns=["text", "team"])
    for seed, count in enumerate([60, 20])
)


class StateScorer(HashScorer):
    """Its scores say nothing. From the fourth layer on, its states know the topic."""

    async def score(self, context, query, *arguments):
        scores = await super().score(context, query, *arguments)
        text = byte_level().decode(context).rpartition("Text:")[2]
        topics = [any(word in text for word in words) for words in WORDS.values()]
        states = [self.next_logprobs([*context, *t.path, t.layer])[:16] / 2 for t in query.taps]
        for state, tap in zip(states, query.taps, strict=True):
            state[:3] += 12 * np.array(topics) * (tap.layer >= 4)
        return replace(scores, states=np.array(states, np.float16) if states else None)


@pytest.fixture(scope="module")
def service():
    service = HashService()
    service.model, service.scorer = replace(service.model, state_shape=SHAPE), StateScorer()
    return service


@pytest.fixture(scope="module")
def client(service):
    with serving_hashes(service) as url, Client(url, max_retries=0) as client:
        yield client


def calibrate(client, schema=SCHEMA, rows=FIT, **options):
    return treeserve.calibrate(client, schema, rows, embedder=False, **options)


@pytest.fixture(scope="module")
def profile(client):
    return Profile.model_validate_json(calibrate(client, cache=False).model_dump_json())


def test_it_learns_from_the_first_layer_that_knows_and_asks_for_no_more(client, service, profile):
    service.scorer.calls.clear()
    answers = client.decide(SCHEMA, NEW.text, calibration=profile)
    assert [answer.fields["team"].value for answer in answers] == [*NEW.team]
    assert [query.num_layers for _, query, _ in service.scorer.calls] == [4] * len(NEW)


def test_a_trace_runs_every_layer_and_changes_no_answer(client, service, profile):
    plain, traced = (
        client.decide(SCHEMA, NEW.text[:2], calibration=profile, trace=own) for own in (False, True)
    )
    assert service.scorer.calls[-1][1].num_layers is None
    assert [own.fields["team"].probabilities for own in plain] == [
        own.fields["team"].probabilities for own in traced
    ]


def test_a_field_without_labels_keeps_the_scores_beside_anothers_head(client, service):
    schema = SCHEMA | DEPENDENT
    answers = client.decide(schema, NEW.text, calibration=calibrate(client, schema))
    assert [answer.fields["team"].value for answer in answers] == [*NEW.team]
    _, query, _ = service.scorer.calls[-1]
    assert (query.num_layers, len(query.taps)) == (None, 1)


def test_the_summary_gives_each_depths_cost_and_gain(client, capsys):
    calibrate(client, verbose=True)
    summary = capsys.readouterr().out
    assert "from the state after layer 4" in summary
    rows = {line[0]: line.split() for line in summary.splitlines() if " of 6 " in line}
    assert (rows["4"][3:5], rows["4"][-1]) == (["67%", "100.0%"], "chosen")
    assert float(rows["3"][4].rstrip("%")) < 70


def test_the_last_layer_can_be_set_and_the_states_can_be_left_out(client):
    def list_layers(**options):
        stages = calibrate(client, **options).list_stages()
        return {own.layer for stage in stages for own in stage.corrections.values()}

    assert list_layers(last_layer=1) <= {0, 1}
    assert list_layers(last_layer=5) == {4}
    assert list_layers(hidden_states=False) == {0}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"last_layer": 7}, "the model has only 6 layers"),
        ({"last_layer": 2, "hidden_states": False}, "needs the hidden states"),
        ({"last_layer": 2, "schema": SCHEMA | DEPENDENT}, "needs 10 labels of every field"),
    ],
)
def test_a_last_layer_that_cannot_be_kept_is_refused(client, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        calibrate(client, **options)


def test_too_many_states_are_done_without(client, monkeypatch, caplog):
    monkeypatch.setattr("treeserve.calibration.scoring.layers._MAX_NUMBERS", 800)
    assert not calibrate(client).target.corrections["team"].state
    assert "there are 60 rows, and 10 would fit" in caplog.text


def test_cached_states_are_used_again_and_cannot_be_read_from_the_disk(client, service, tmp_path):
    first = calibrate(client)
    request = {"schema": SCHEMA, "contexts": [FIT.text[0]], "hidden_states": [4]}
    [result] = client.call(client.backend.decide, request).results
    state = unpack(result.hidden_states["team"][4]).astype("<f2").tobytes()
    assert len(state) == 2 * SHAPE.width
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert files
    assert not any(state in path.read_bytes() for path in files)

    service.scorer.calls.clear()
    assert calibrate(client) == first
    assert treeserve.evaluate(client, SCHEMA, FIT, calibration=first).fields["team"].accuracy == 1
    assert not service.scorer.calls


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (None, "calibration: needs the model's hidden states"),
        (SHAPE.model_copy(update={"num_layers": 3}), "needs layer 4, and the model has 3"),
        (SHAPE.model_copy(update={"width": 8}), "do not fit the model's hidden states"),
    ],
)
def test_a_model_without_those_states_says_so(client, service, profile, monkeypatch, shape, cause):
    monkeypatch.setattr(service, "model", replace(service.model, state_shape=shape))
    with pytest.raises(InvalidRequestError, match=cause):
        client.decide(SCHEMA, ["a"], calibration=profile)


@pytest.mark.parametrize("width", [8, 64])
def test_a_heads_unseen_logits_are_close_to_those_of_a_fit_without_the_row(width):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    states = rng.standard_normal((40, width)) + 2 * np.eye(width)[labels]
    expert = fit_state_head(1, states, labels, 3)

    def predict(linear, rows):
        return linear.predict(Inputs(np.zeros((len(rows), 3)), np.empty(0), {1: rows}))

    without = [
        fit_state_head(1, np.delete(states, n, 0), np.delete(labels, n), 3) for n in range(9)
    ]
    refitted = np.vstack([predict(own.linear, states[[n]]) for n, own in enumerate(without)])
    truths = np.arange(9), labels[:9]
    assert -0.05 < np.mean((expert.unseen[:9] - refitted)[truths]) < 0.01
    # A fit weighs a value by its rarity, which leaving a row out changes.
    counts = np.bincount(labels)[labels[:9]]
    weights, weights_without = np.sqrt(40 / 3 / counts), np.sqrt(39 / 3 / (counts - 1))
    gap, flattery = (
        np.mean(own[truths] / weights - refitted[truths] / weights_without)
        for own in (expert.unseen[:9], predict(expert.linear, states[:9]))
    )
    assert abs(gap) < 0.05 < flattery


def test_a_head_is_as_sure_of_a_rare_value_as_of_a_common_one():
    labels = np.repeat(range(4), [60, 60, 60, 8])
    states = np.random.default_rng(0).standard_normal((188, 64)) + 3 * np.eye(64)[labels]
    own = fit_state_head(1, states, labels, 4).unseen[range(188), labels]
    assert own[labels == 3].mean() > 0.8 * own[labels < 3].mean()
