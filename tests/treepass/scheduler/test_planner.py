import pickle
from contextlib import closing

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.v1.request import Request

from speculative import SpeculationOptions
from speculative.pacer import Pace, Pacer
from treepass.payload import Speculation, take_speculation
from treepass.relay import Relay, RelayLine
from treepass.scheduler.planner import DraftPlanner, Round
from treepass.scheduler.sequence import DraftedSequence


async def test_a_drafter_that_brings_nothing_is_soon_rarely_asked():
    params = SamplingParams(max_tokens=100, seed=1)
    planner, depths = DraftPlanner([4, 4], max_model_len=512, vocab_size=512), []
    with closing(Relay(None)) as relay:
        speculation = Speculation(SpeculationOptions(), relay.address)
        sequence = DraftedSequence(Request("id", [5, 6], params, None), params, speculation)
        for _ in range(200):
            round_ = planner.plan([sequence], batch_size=1)
            pacer, depth = round_.pace
            if depth:
                assert planner.collect(round_) == {}
            pacer.record(depth, 1 + 0.2 * depth)
            depths.append(depth)
    assert depths[100:].count(0) > 85


async def test_the_wait_for_a_draft_allows_for_reading_new_text_once(monkeypatch):
    waits = []
    monkeypatch.setattr(RelayLine, "send", lambda *_: None)
    monkeypatch.setattr(RelayLine, "receive", lambda _, timeout_s: waits.append(timeout_s) or {})
    params, pacer = SamplingParams(max_tokens=100, seed=1), Pacer()
    pacer.record(0, 0.01)
    planner = DraftPlanner([4, 4], max_model_len=1024, vocab_size=512)
    with closing(Relay(None)) as relay:
        speculation = Speculation(SpeculationOptions(), relay.address)
        sequence = DraftedSequence(Request("id", [5] * 640, params, None), params, speculation)
        round_ = Round(Pace(pacer, 2), [sequence], batch_size=1)
        for _ in range(2):
            planner.order(round_)
            planner.collect(round_)
    assert waits == pytest.approx([0.12, 0.02])


def test_the_sequences_of_one_request_hold_its_prediction_once():
    extra_args = Speculation(
        SpeculationOptions(), prediction=np.arange(500, dtype=np.int32)
    ).to_extra_args()
    sent = [SamplingParams(extra_args=pickle.loads(pickle.dumps(extra_args))) for _ in range(2)]
    first, second = (
        DraftedSequence(Request("id", [5], params, None), params, take_speculation(params))
        for params in sent
    )
    assert np.shares_memory(first.prediction._tokens, second.prediction._tokens)
    assert [params.extra_args for params in sent] == [{}, {}]
