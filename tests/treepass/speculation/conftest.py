"""One target for this folder's tests, a drafter that takes turns and one that runs ahead."""

import asyncio
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.support.engines import running
from tests.support.generation import TREE, Pair
from treepass.config.build import EngineFeatures
from treepass.frontend.drafter import Drafter


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="package")
async def engines(model, tiny_drafter):
    # The cache is small enough that a dozen long generations preempt each other.
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 96}
    features = EngineFeatures(TREE, {"model": tiny_drafter.path}, shared_step_tokens=32)
    drafting = EngineFeatures(is_drafter=True)
    async with AsyncExitStack() as stack:
        yield await asyncio.gather(
            stack.enter_async_context(running(model, features, async_scheduling=True, **sizes)),
            stack.enter_async_context(running(tiny_drafter, drafting)),
            stack.enter_async_context(running(tiny_drafter, drafting, **sizes)),
        )


@pytest.fixture(scope="package")
async def drafter(engines):
    return await Drafter.start(engines[1], "127.0.0.1", runs_ahead=False)


@pytest.fixture(scope="package")
async def drafter_ahead(engines):
    return await Drafter.start(engines[2], "127.0.0.1", runs_ahead=True)


@pytest.fixture(scope="package")
def shared_pair(engines):
    return Pair(engines[0])


@pytest.fixture
async def pair(shared_pair, drafter):
    await shared_pair.connect(drafter.address)
    shared_pair.steps.clear()
    return shared_pair


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack
