import os
import re
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from httpx._transports import default as transports
from hypothesis import settings

from treeserve.environment import keep_local

keep_local()
if not torch.cuda.is_available():
    # Triton chooses its interpreter as it is imported.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
# Tiny models gain nothing from threads, whose busy waiting slows every other process.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# On a GPU, Triton would otherwise multiply float32 with 10 bits of mantissa.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# vLLM would otherwise ask NVIDIA's server for FlashInfer's kernels.
os.environ["FLASHINFER_CUBINS_REPOSITORY"] = "nowhere"
if torch.cuda.is_available():
    # As on a machine without a CUDA toolkit, such as our image.
    os.environ["CUDA_HOME"] = "/nowhere"
    # Trying every tile size takes a hybrid's start minutes.
    os.environ["VLLM_TRITON_FORCE_FIRST_CONFIG"] = "1"
    # vLLM would otherwise give each config its own, and so compile the same kernels for each.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Each of hundreds of HTTP clients would read all the root certificates again.
transports.create_ssl_context = cache(transports.create_ssl_context)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Started first, so that the quick tests fill the gaps and both processes end together.
_SLOWEST_FIRST = [
    "test_real_weights",
    "test_engines",
    "gpu",
    "deployed",
    "speculation",
    "served",
    "hashed",
    "test_autoscaling",
    "test_readme",
    "test_local",
    "test_serve",
    "test_families",
    "test_tree_pass",
]


def _find_group(item):
    """A folder with an `__init__.py` shares its engines, and otherwise a file does."""
    if item.path.parent.name == "gpu":
        return item.path.stem + re.sub(r"\W", "_", item.name)  # each starts its own
    return item.path.parent.name if item.path.with_name("__init__.py").exists() else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(_SLOWEST_FIRST)}
    items.sort(key=lambda i: ranks.get(i.path.stem, ranks.get(i.path.parent.name, len(ranks))))
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
        item.add_marker(pytest.mark.xdist_group(_find_group(item)))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TREESERVE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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
