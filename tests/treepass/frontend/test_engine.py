from importlib import metadata

import pytest

from tests.support.engines import running
from tests.support.hash_app import CORE_FAILURE
from treepass import check_vllm_version
from treepass.frontend.engine import Engine


def test_another_vllm_version_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.37.0")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.36\.0, but 0\.37\.0 is installed"):
        check_vllm_version()


def test_a_local_build_of_the_pinned_version_is_accepted(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.36.0+cu130")
    assert check_vllm_version() is None


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"max_modle_len": 5}, "vLLM has no argument named max_modle_len"),
        ({"worker_cls": "mine"}, "treeserve sets worker_cls itself"),
        ({"max_logprobs": 20}, "max_logprobs must be at least 256"),
    ],
)
async def test_bad_engine_arguments_are_named(engine_args, message):
    with pytest.raises(ValueError, match=message):
        await Engine.start("unused", engine_args)


async def test_a_core_that_cannot_start_fails_as_the_server_expects(tiny_model):
    with pytest.raises(RuntimeError, match=CORE_FAILURE):
        async with running(tiny_model("qwen3"), kv_cache_memory_bytes=4096, max_model_len=2048):
            pass
