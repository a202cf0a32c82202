import os
from importlib import metadata
from unittest.mock import patch

import pytest
from prometheus_client import REGISTRY
from transformers import GraniteMoeHybridConfig
from vllm.platforms import builtin_platform_plugins

from tests.support.engines import running
from tests.support.generation import CHAIN
from tests.support.hash_app import CORE_FAILURE
from treepass import CPU_ENVIRONMENT, check_vllm_version
from treepass.config.build import EngineFeatures, build_config
from treepass.cpu import detect_platform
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


async def test_an_engine_registers_no_metrics_that_another_would_clash_with(tiny_model):
    async with running(tiny_model("qwen3")):
        assert "vllm:num_requests_running" not in {metric.name for metric in REGISTRY.collect()}


async def test_the_window_is_fitted_to_the_cache_and_reported(tiny_model, caplog):
    async with running(tiny_model("qwen3"), kv_cache_memory_bytes=2**20) as engine:
        window = engine.tokenizer_spec.max_tokens + 1
    assert 900 < window <= 1024
    assert (
        f"The window is {window:,} tokens, as the cache cannot hold the model's 2,048"
        in caplog.text
    )


def test_a_hybrid_architecture_without_recurrent_layers_takes_a_drafter(tmp_path):
    """As Granite 4.0-micro is."""
    sizes = {"num_hidden_layers": 2, "layer_types": ["attention", "attention"]}
    GraniteMoeHybridConfig(architectures=["GraniteMoeHybridForCausalLM"], **sizes).save_pretrained(
        tmp_path
    )
    _, obstacles = build_config(str(tmp_path), {}, EngineFeatures(CHAIN, {"model": "unused"}))
    assert obstacles == []


def test_the_cpu_is_taken_beside_a_gpu_only_when_chosen(monkeypatch):
    monkeypatch.setitem(builtin_platform_plugins, "cuda", lambda: "a card")
    with patch.dict(os.environ, TREESERVE_DEVICE=""):
        assert detect_platform() is None
        os.environ.update(CPU_ENVIRONMENT)
        assert detect_platform().endswith("TorchCpuPlatform")
