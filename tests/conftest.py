import os
import signal
from functools import cache

import pytest
import torch
from hypothesis import settings

from treeserve.environment import keep_local

keep_local()
if not torch.cuda.is_available():
    # Triton chooses its interpreter as it is imported.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
# Tiny models gain nothing from threads, whose busy waiting slows every other process.
os.environ["OMP_NUM_THREADS"] = "1"
# On a GPU, Triton would otherwise multiply float32 with 10 bits of mantissa.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Two Ray clusters at once would fight over ports and cores.
_WITH_RAY = ("/deployed/", "/hashed/", "/served/", "test_autoscaling.py", "test_serve.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process takes all tests that need Ray. Those that share an engine stay together."""
    for item in items:
        group = item.path.parent if item.path.with_name("__init__.py").exists() else item.path
        has_ray = any(part in item.nodeid for part in _WITH_RAY)
        item.add_marker(pytest.mark.xdist_group("ray" if has_ray else group.stem))


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives a random model of the named family, made once."""
    from tests.support.models import TinyModel

    return cache(lambda family: TinyModel.create(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def tiny_drafter(tiny_model, tmp_path_factory):
    return tiny_model("qwen3").imitate(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def hash_model(tmp_path_factory):
    from decision.prompt.tokenizer import TokenizerSpec
    from tests.support.hash_app import HashModel
    from tests.support.hashes import HashScorer
    from tests.support.tokenizers import byte_level

    spec = TokenizerSpec.of(byte_level(), HashScorer.max_tokens)
    return HashModel.create(tmp_path_factory.mktemp("hash"), spec)
