"""Engines with a server's settings: compiled, with CUDA graphs, bfloat16 and room for drafts."""

import logging

import pytest
from transformers import AutoConfig

from tests.support.cards import choose_backend
from tests.support.engines import call_worker, random_tokens, running_by_default
from tests.support.generation import TREE
from tests.support.mixes import assert_mixes_are_exact, draw_long_trees
from tests.support.models import TinyModel
from tests.support.rounds import assert_drafts_follow, assert_generates_and_verifies
from tests.support.states import assert_reads_states
from tests.support.tokenizers import byte_level
from treepass.config.build import EngineFeatures
from treepass.frontend.drafter import Drafter
from treepass.frontend.scorers import BranchScorer, TreeScorer

FP8, FLOAT32 = {"kv_cache_dtype": "fp8"}, {"dtype": "float32"}


@pytest.fixture(autouse=True)
def show_trials(caplog):
    caplog.set_level(logging.DEBUG, "treeserve")


@pytest.mark.parametrize("backend", ["FLASH_ATTN2", "FLASH_ATTN3"])
async def test_drafts_are_made_and_verified(tiny_model, backend):
    model, prompt = tiny_model("qwen3"), random_tokens("prefix", 150)
    # In bfloat16, the likeliest token would too often be another.
    args = choose_backend(backend) | {"dtype": "float16"}
    async with running_by_default(model, EngineFeatures(is_drafter=True), **args) as engine:
        drafter = await Drafter.start(engine, "127.0.0.1", runs_ahead=True)
        await assert_drafts_follow(model, drafter, [prompt[:70], prompt[:13]], 0.03)
    async with running_by_default(model, EngineFeatures(TREE), **args) as engine:
        await assert_generates_and_verifies(engine, model, prompt)


@pytest.mark.parametrize(
    ("family", "backend", "args"),
    [
        ("llama", "FLASHINFER", FP8),
        ("qwen3_5-wide", None, {}),
        ("qwen3_5_text-wide", "FLASH_ATTN2", {}),
        ("nemotron_h", None, {}),
        ("granitemoehybrid", "FLASH_ATTN2", {}),
        ("mamba2", None, FLOAT32),
        ("llama", "FLASH_ATTN4", {}),
        ("llama", None, FP8),
        ("gpt_oss", None, {}),
        ("gpt_oss", "TRITON_ATTN", {}),
        ("gemma4_text", None, {}),
        ("gemma2", "FLASH_ATTN2", {}),
        ("lfm2", None, {}),
        ("llama4_text", None, {}),
        ("bloom", None, {}),
        ("qwen3", "FLASH_ATTN2", {"dtype": "float16"}),
        ("qwen3", "FLASH_ATTN3", {}),
        ("qwen3", "TRITON_ATTN", FP8),
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else value or "default",
)
async def test_mixes_are_exact(tiny_model, family, backend, args):
    model = tiny_model(family)
    async with running_by_default(
        model, **args, **choose_backend(backend) if backend else {}
    ) as engine:
        assert isinstance(engine.scorer, TreeScorer)
        backends = await call_worker(engine, "list_backends")
        print(backends, await call_worker(engine, "graph_mode"))
        assert backend is None or backends == [backend]
        # FP8 has four bits fewer than bfloat16, but only the cache is in it.
        slack = 5 if args == FP8 else 1
        long_trees = draw_long_trees(1) if family.startswith("qwen3_5") else []
        await assert_mixes_are_exact(engine, model, [1, 2], slack, long_trees)
        # These steps leave the compiled model, and 16 bits round more.
        if family in ("llama", "qwen3", "qwen3_5_text-wide") and args != FP8:
            await assert_reads_states(engine, model, random_tokens("states", 40), 0.3)


@pytest.mark.parametrize(
    ("architecture", "option"),
    [("Step1ForCausalLM", "use_alibi_sqrt"), ("Rnj1ForCausalLM", "chunk_lookback")],
)
async def test_an_unknown_attention_option_brings_the_branch_scorer(
    tmp_path, caplog, architecture, option
):
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    if option == "chunk_lookback":
        config = AutoConfig.for_model("gemma3_text", sliding_window=32, **sizes)
        config.layer_types = ["chunked_attention", "full_attention"]
        config.rope_parameters = dict.fromkeys(
            config.layer_types, config.rope_parameters["full_attention"]
        )
    else:
        config = AutoConfig.for_model("llama", num_attention_groups=2, **sizes)
    config.architectures, config.max_position_embeddings = [architecture], 512
    config.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    args = choose_backend("TRITON_ATTN") | {"load_format": "dummy", "enforce_eager": True}
    async with running_by_default(TinyModel(str(tmp_path), None), **args) as engine:
        assert isinstance(engine.scorer, BranchScorer)
    assert f"the tree pass is not exact with the attention option {option}." in caplog.text
