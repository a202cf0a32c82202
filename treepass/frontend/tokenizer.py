"""Loads a model's tokenizer with its chat format, before any weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file
from vllm.config import ModelConfig
from vllm.renderers.hf import resolve_chat_template, resolve_chat_template_content_format
from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer

from decision.prompt.tokenizer import TokenizerSpec
from tokentree.log import logger


def load_tokenizer(config: ModelConfig) -> tuple[PreTrainedTokenizerBase, TokenizerSpec]:
    """With the template that vLLM would render, and the tokens that the model was trained on."""
    if config.tokenizer_mode.startswith("deepseek_v"):
        deepseek = _load_deepseek(config)
        return deepseek, TokenizerSpec.of(deepseek, config.max_model_len)
    tokenizer: Any = get_tokenizer(
        config.tokenizer,
        tokenizer_mode="hf",
        revision=config.tokenizer_revision,
        trust_remote_code=config.trust_remote_code,
        fix_mistral_regex=True,
    )
    template = resolve_chat_template(tokenizer, None, None, model_config=config)
    tokenizer.chat_template = template = template or _convert_tekken(config)
    if not template:
        logger.warning(
            "%s has no chat template, so it is prompted as a base model.", config.tokenizer
        )
    content_format = resolve_chat_template_content_format(
        template, None, "auto", tokenizer, model_config=config
    )
    spec = TokenizerSpec.of(tokenizer, config.max_model_len, content_format == "openai")
    _mend_vllms_tokenizer(config, tokenizer)

    earlier = _load_earlier_spec(config)
    if earlier and replace(earlier, chat_template=spec.chat_template) == spec:
        return tokenizer, earlier
    return tokenizer, replace(spec, earlier=earlier)


def _load_earlier_spec(config: ModelConfig) -> TokenizerSpec | None:
    """As prompt versions 1 and 2 have it, which stored profiles and unfinished outputs select."""
    tokenizer = _load(config.tokenizer, config.tokenizer_revision, config.trust_remote_code)
    tokenizer.chat_template = tokenizer.chat_template or _convert_tekken(config)
    try:
        return TokenizerSpec.of(tokenizer, config.max_model_len)
    except (TypeError, ValueError):  # then nothing was ever stored for this model
        return None


def _mend_vllms_tokenizer(config: ModelConfig, ours: Any) -> None:
    """Generation uses that one, which would split words by the same wrong pattern."""
    if getattr(ours.backend_tokenizer, "fix_mistral_regex", False):
        vllms = cached_tokenizer_from_config(config)
        if backend := getattr(vllms, "backend_tokenizer", None):
            backend.pre_tokenizer = ours.backend_tokenizer.pre_tokenizer


def _convert_tekken(config: ModelConfig) -> Any:
    """The chat template that Mistral's own file stands for, if the model has one."""
    tekken = cached_file(
        config.tokenizer,
        "tekken.json",
        revision=config.tokenizer_revision,
        _raise_exceptions_for_missing_entries=False,
    )
    if not tekken:
        return None
    from mistral_common.integrations.chat_templates import chat_templates

    return chat_templates.convert_tokenizer_to_chat_template(
        tekken, use_special_token_variables=False
    )


def _load(name: str, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    # Mistral's own format is not one that the `tokenizers` library, and so a router, can load.
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code, mistral_format=False
    )
    return tokenizer


def _load_deepseek(config: ModelConfig) -> PreTrainedTokenizerBase:
    """These have no Jinja template. vLLM writes their chats in Python."""
    loaded = get_tokenizer(
        config.tokenizer, tokenizer_mode=config.tokenizer_mode, revision=config.tokenizer_revision
    )
    tokenizer = cast(PreTrainedTokenizerBase, loaded)
    # In a template's place, a sample shows that there is a chat format, and its control tokens.
    chat = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]
    tokenizer.chat_template = str(
        tokenizer.apply_chat_template(chat, tokenize=False, thinking=True)
    )
    return tokenizer


def check_same_vocabulary(target: PreTrainedTokenizerBase, draft_args: Mapping[str, Any]) -> None:
    """`draft_args` are the drafter's engine arguments, with its `model`.

    Only tokenizers are compared, so the models' embeddings may be padded differently.
    """
    draft = _load(
        draft_args.get("tokenizer") or draft_args["model"],
        draft_args.get("tokenizer_revision") or draft_args.get("revision"),
        draft_args.get("trust_remote_code", False),
    )
    ours, theirs = target.get_vocab(), draft.get_vocab()
    if differences := ours.items() ^ theirs.items():
        token, _ = min(differences, key=lambda entry: entry[1])
        raise ValueError(
            f"draft: {draft_args['model']} has another tokenizer than the target. For one,"
            f" {token!r} is token {theirs.get(token)} there and {ours.get(token)} here"
        )
