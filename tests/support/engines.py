import asyncio
import multiprocessing
import random
from contextlib import asynccontextmanager

import numpy as np
import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.model_executor.models import registry
from vllm.utils import random_uuid

from speculative.options import SpeculationOptions
from tests.support.models import VOCAB_SIZE
from tests.support.servers import SMALL_ENGINE
from tokentree.query import Fork, TreeQuery
from treepass.config.build import EngineFeatures
from treepass.frontend import launch
from treepass.frontend.engine import Engine
from treepass.patches import patch

HAS_GPU = torch.cuda.is_available()
SERVER_FEATURES = EngineFeatures(SpeculationOptions())
# All that it takes for several engines to share a device.
SHARING = {"kv_cache_memory_bytes": 2**30} | ({"gpu_memory_utilization": 0.05} if HAS_GPU else {})

# These engines share one import of vLLM. Those in Serve's replicas are spawned as ever.
multiprocessing.set_forkserver_preload(["tests.support.forkserver"])
launch._Core._Popen = staticmethod(multiprocessing.context.ForkServerProcess._Popen)
# Nor is it imported once more to inspect each architecture.
patch(registry, "_run_in_subprocess", lambda fn: fn())


def running(model, features=None, **engine_args):
    """A small engine, in float32."""
    return running_by_default(model, features, **SMALL_ENGINE | engine_args)


@asynccontextmanager
async def running_by_default(model, features=SERVER_FEATURES, **engine_args):
    """With a server's settings."""
    args = SHARING | {"worker_extension_cls": "tests.support.worker.Probes"} | model.engine_args
    engine = await Engine.start(model.path, args | engine_args, features=features)
    try:
        yield engine
    finally:
        engine.shutdown()


async def call_worker(engine, method, *args):
    return (await engine.llm.collective_rpc(method, args=args))[0]


async def generate(engine, tokens, **params):
    outputs = engine.llm.generate(tokens_input(tokens), SamplingParams(**params), random_uuid())
    return [output async for output in outputs][-1]


def random_tokens(seed, count):
    return random.Random(seed).choices(range(5, VOCAB_SIZE), k=count)


def random_query(seed, num_forks=12, max_depth=6):
    """Few distinct tokens, so that paths share prefixes and siblings repeat each other's."""
    rng = random.Random(seed)
    alphabet = random_tokens(seed, 3)
    return TreeQuery(
        Fork(
            tuple(rng.choices(alphabet, k=rng.randint(1, max_depth))),
            tuple(rng.sample(range(VOCAB_SIZE), rng.randint(1, 5))),
        )
        for _ in range(num_forks)
    )


def assert_exact(scores, model, context, query, tolerance=1e-4):
    """On log-probabilities, which is stricter than the same bound on probabilities."""
    np.testing.assert_allclose(scores.logprobs, model.score(context, query), rtol=0, atol=tolerance)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
