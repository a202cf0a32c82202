"""Random steps against `transformers`. The GPU suite runs the same on each backend."""

import pytest

from tests.support.engines import SERVER_FEATURES, call_worker, running
from tests.support.mixes import assert_mixes_are_exact


@pytest.mark.parametrize(("family", "seed"), [("qwen3", 1), ("gemma2", 2), ("lfm2", 3)])
async def test_mixes_of_trees_prefixes_and_streams_are_exact(tiny_model, family, seed):
    model = tiny_model(family)
    args = {"max_num_batched_tokens": 512, "async_scheduling": True}
    async with running(model, SERVER_FEATURES, **args) as engine:
        await call_worker(engine, "overlap_steps", True)
        await assert_mixes_are_exact(engine, model, [seed])
