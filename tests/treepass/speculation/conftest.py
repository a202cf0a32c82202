"""One target and one drafter for this folder's tests, in float32."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.engines import running
from tests.support.generation import TREE, Pair
from treepass.config import EngineFeatures
from treepass.frontend.drafter import Drafter


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="package")
async def engines(model, tiny_drafter):
    # The cache is small enough that a dozen long generations preempt each other.
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 96}
    features = EngineFeatures(TREE, {"model": tiny_drafter.path}, shared_step_tokens=32)
    async with AsyncExitStack() as stack:
        yield await asyncio.gather(
            stack.enter_async_context(running(model, features, async_scheduling=True, **sizes)),
            stack.enter_async_context(running(tiny_drafter, EngineFeatures(is_drafter=True))),
        )


@pytest.fixture(scope="package")
async def drafter(engines):
    return await Drafter.start(engines[1])


@pytest.fixture(scope="package")
async def shared_pair(engines, drafter):
    pair = Pair(engines[0], drafter.draft_all)
    yield pair
    pair.relay.close()


@pytest.fixture
def pair(shared_pair, drafter):
    shared_pair.source = drafter.draft_all
    shared_pair.rounds.clear()
    shared_pair.steps.clear()
    return shared_pair
