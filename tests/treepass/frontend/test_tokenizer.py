import json
import shutil
from copy import deepcopy
from importlib import resources

import numpy as np
import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, MistralConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.renderers import ChatParams, renderer_from_config

from decision.pipeline import decide
from decision.prompt.encoder import Encoder
from decision.prompt.tokenizer import TokenizerSpec
from decision.scoring.compiler import Compiler
from decision.scoring.executor import LocalExecutor, Model
from tests.support.hashes import HashScorer
from tests.support.readme import MODEL
from tests.support.tokenizers import CHATML, byte_level
from treepass.frontend import engine
from treepass.frontend.tokenizer import load_tokenizer
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import DecisionRequest

TEKKEN = resources.files("mistral_common") / "data/tekken_240911.json"
PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)


def configure(folder, mode="auto"):
    if not (folder / "config.json").exists():
        LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return ModelConfig(str(folder), tokenizer_mode=mode, max_model_len=2048)


def load_spec(folder, mode="auto"):
    return load_tokenizer(configure(folder, mode))[1]


def save_mistral_config(folder, **keys):
    config = MistralConfig(architectures=["MistralForCausalLM"]).to_dict() | keys
    (folder / "config.json").write_text(json.dumps(config))


def save_tekken(folder, num_tokens):
    """Mistral's own file with its commonest tokens, as each load of all of them takes seconds."""
    tekken = json.loads(TEKKEN.read_text())
    config = tekken["config"]
    config["num_vocab_tokens"] = num_tokens
    config["default_vocab_size"] = num_tokens + config["default_num_special_tokens"]
    del tekken["vocab"][num_tokens:]
    (path := folder / "tekken.json").write_text(json.dumps(tekken))
    return path


async def trace(spec, **keys):
    """The version that a request gets, and its prompt."""
    model = Model("any", Weights(model="any", revision="1"), Compiler(spec))
    body = {"schema": {"late": {"type": "boolean"}}, "contexts": ["'The iPhone' cost 1250."]}
    request = DecisionRequest(**body, **keys, trace=True)
    scorer = HashScorer()
    scorer.next_logprobs = lambda _: np.zeros(2**17)  # for any vocabulary
    response = await decide(request, LocalExecutor(model, scorer))
    return response.prompt_version, response.results[0].trace["late"].prompt_token_ids


async def assert_only_new_requests_change(spec, folder):
    """Profiles and unfinished outputs name version 1 or 2, which read the tokenizer's own files."""
    released = TokenizerSpec.of(AutoTokenizer.from_pretrained(folder), 2048)
    for version in (1, 2):
        stored = await trace(released, prompt_version=version)
        assert await trace(spec, prompt_version=version) == stored
    version, tokens = await trace(spec)
    assert version == 4
    assert tokens != stored[1]


@pytest.mark.parametrize(
    ("own", "processors"), [(PARTS_ONLY, None), (None, PARTS_ONLY), (None, CHATML)]
)
async def test_a_template_is_found_and_rendered_as_vllm_does(tiny_model, tmp_path, own, processors):
    shutil.copytree(tiny_model("idefics3").path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    if own:
        (tmp_path / "chat_template.jinja").write_text(own)
    else:
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": processors}))
    spec = load_spec(tmp_path)

    turns = {"system": "S", "user": "U", "assistant": "A"}
    chat = [{"role": role, "content": turns[role]} for role in (*turns, "user")]
    renderer = renderer_from_config(VllmConfig(configure(tmp_path)))
    params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
    frame, (_, rendered) = spec.frame, renderer.render_messages(chat, params)
    ours = f"{frame.opening}S{frame.lead}U{frame.reply}A{frame.follow}U{frame.closing}"
    assert ours == rendered["prompt"]
    if processors:
        await assert_only_new_requests_change(spec, tmp_path)
    else:
        assert (await trace(spec))[0] == 4


async def test_mistrals_wrong_pattern_is_replaced_for_decisions_and_generation(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "converted"
    source.mkdir()
    tekken = save_tekken(source, 101_000)  # transformers mends no smaller vocabulary
    save_mistral_config(source)
    tokenizer = AutoTokenizer.from_pretrained(source, mistral_format=False)
    # As in the published conversions, which take the start of 'The for a contraction.
    words = Regex(r"(?i:'s|'t)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+")
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(words, "isolated")
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    save_mistral_config(folder, transformers_version="4.50.0")

    text = "'The iPhone' cost 1250 at McDonald's./\n"
    expected = Tekkenizer.from_file(tekken).encode(text, bos=False, eos=False)
    assert tokenizer.encode(text, add_special_tokens=False) != expected
    spec = load_spec(folder)
    assert Encoder(spec).encode(text) == expected
    renderer = renderer_from_config(VllmConfig(configure(folder)))
    assert renderer.tokenizer.encode(text, add_special_tokens=False) == expected
    await assert_only_new_requests_change(spec, folder)


async def test_for_other_models_version_3_equals_version_2():
    _, spec = load_tokenizer(ModelConfig(MODEL))
    assert spec == TokenizerSpec.of(AutoTokenizer.from_pretrained(MODEL), spec.max_tokens)
    _, tokens = await trace(spec, prompt_version=2)
    assert await trace(spec, prompt_version=3) == (3, tokens)


def test_a_tekken_file_alone_gives_mistrals_chat_format(tmp_path):
    save_mistral_config(tmp_path)
    save_tekken(tmp_path, 1000)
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
