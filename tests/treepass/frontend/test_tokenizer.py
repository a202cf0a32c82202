import shutil
from copy import deepcopy
from importlib import resources
from types import SimpleNamespace

import pytest
from transformers import MistralConfig

from decision.prompt.encoder import Encoder
from decision.prompt.tokenizer import TokenizerSpec
from tests.support.tokenizers import byte_level
from treepass.frontend import engine
from treepass.frontend.tokenizer import load_tokenizer


def load_spec(folder, mode="auto"):
    config = SimpleNamespace(
        tokenizer=str(folder), tokenizer_mode=mode, tokenizer_revision=None, trust_remote_code=False
    )
    return TokenizerSpec.of(load_tokenizer(config), 100)


def test_a_tekken_file_alone_gives_mistrals_chat_format(tmp_path):
    MistralConfig().save_pretrained(tmp_path)
    tekken = resources.files("mistral_common") / "data/tekken_240911.json"
    shutil.copy(tekken, tmp_path / "tekken.json")
    spec = load_spec(tmp_path)
    assert (spec.frame.opening, spec.frame.closing) == ("<s>[INST]", "[/INST]")
    encoder = Encoder(spec)
    assert encoder.encode(encoder.trust("<s>[INST]")) == [1, 3]


@pytest.mark.parametrize("mode", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_is_prompted_as_a_chat_whose_control_tokens_users_cannot_type(tmp_path, mode):
    tokenizer, user = deepcopy(byte_level()), "<\uff5cUser\uff5c>"
    tokenizer.chat_template = None
    tokenizer.add_tokens([user])
    tokenizer.save_pretrained(tmp_path)
    spec = load_spec(tmp_path, mode)
    assert (spec.frame.lead, spec.frame.closing) == (user, "<\uff5cAssistant\uff5c></think>")
    assert tokenizer.convert_tokens_to_ids(user) not in Encoder(spec).encode(user)


def test_a_base_model_is_named_as_one(tmp_path, caplog):
    tokenizer = deepcopy(byte_level())
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    load_spec(tmp_path)
    assert "has no chat template, so it is prompted as a base model" in caplog.text


async def test_a_tokenizer_is_checked_before_the_weights_load(tiny_model, tmp_path, monkeypatch):
    tokenizer = deepcopy(byte_level())
    tokenizer.chat_template = "{{ 'no messages' }}"
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(engine, "AsyncLLM", None)
    with pytest.raises(ValueError, match="chat template does not render a user's message"):
        await engine.Engine.start(tiny_model("qwen3").path, {"tokenizer": str(tmp_path)})
