from contextlib import closing

from vllm import SamplingParams
from vllm.v1.request import Request

from speculative import SpeculationOptions
from treepass.draft_planner import DraftPlanner
from treepass.payload import Speculation
from treepass.relay import Relay
from treepass.sequence import DraftedSequence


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
