"""Under `max_error`, a row that is unlike the profile's abstains."""

import pandas as pd
import pytest

import treeserve
from decision.calibration.guarantee import Guarantee
from decision.schema.parse import parse_schema
from tests.support.hash_server import HashService, serving_hashes
from tests.support.hashes import HashEmbedder, HashScorer
from tests.support.tokenizers import byte_level
from tests.support.topics import SCHEMA, WORDS, draw_rows
from treeserve import Client
from treeserve_client.wire.profile import FieldOutcomes, Holdout
from treeserve_client.wire.request import Task
from treeserve_client.wire.response import FieldAnswer

FIT, NEW = (
    pd.DataFrame(draw_rows(count, seed), columns=["text", "team"])
    for seed, count in enumerate([120, 40])
)
STRANGE = "What is a good pasta recipe?"


class TopicScorer(HashScorer):
    """It answers technical to a text of no topic, but would rather say something else."""

    def next_logprobs(self, tokens):
        prompt, _, reply = byte_level().decode(tokens).rpartition("assistant\n")
        text = prompt.rpartition("Text:")[2]
        team = next((team for team, words in WORDS.items() if any(w in text for w in words)), None)
        whole, so_far = (
            byte_level().encode(t) for t in (f'{{"team": "{team or "technical"}"}}', reply)
        )
        logprobs = super().next_logprobs(tokens) / 4 - 12
        logprobs[whole[min(len(so_far), len(whole) - 1)]] = -0.1 if team else -3
        return logprobs


@pytest.fixture(scope="module")
def client():
    service = HashService(HashEmbedder())
    service.scorer, service.embedder.width = TopicScorer(), 384
    with serving_hashes(service) as url, Client(url, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("embedder", [True, False])
def test_a_strange_row_abstains_and_usual_ones_do_not(client, embedder):
    profile = treeserve.calibrate(client, SCHEMA, FIT, embedder=embedder)
    floors = profile.target.familiarity
    if embedder:  # so that only the similarity can tell
        floors.label_masses.clear()
    request = {"schema": SCHEMA, "contexts": [STRANGE, *NEW.text], "max_error": 0.1}
    request["calibration"] = profile.model_dump()
    strange, *usual = client.call(client.backend.decide, request).results
    assert strange.unfamiliar
    assert strange.fields["team"].abstain
    assert sum(own.fields["team"].abstain for own in usual) <= 2

    labelled = pd.DataFrame({"text": [STRANGE], "team": ["legal"]})
    report = treeserve.evaluate(client, SCHEMA, labelled, calibration=profile, max_error=0.1)
    assert report.fields["team"].answered == 0


def test_held_out_rows_that_would_abstain_do_not_vouch_for_the_others():
    fields, request = parse_schema(SCHEMA), Task.model_construct(max_error=0.1)
    answer = FieldAnswer(value="legal", probability=0.95, scored_nodes=1, tree=True, label_mass=1)

    def abstains(unfamiliar):
        rows = {"probabilities": [0.9] * 240, "are_right": [True] * 232 + [False] * 8}
        outcomes = FieldOutcomes(**rows, truths=[0.9] * 240, unfamiliar=unfamiliar)
        guarantee = Guarantee(
            request, fields, Holdout(fields={"team": outcomes}, decision=outcomes)
        )
        return guarantee.annotate({"team": answer})["team"].abstain

    assert (abstains([]), abstains([*range(200)])) == (False, True)
