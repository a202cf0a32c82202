"""Loads a model's tokenizer with its chat format, before any weights."""

import logging
from collections.abc import Mapping
from typing import Any, cast

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file
from vllm.config import ModelConfig
from vllm.tokenizers import get_tokenizer

logger = logging.getLogger("treeserve")


def load_tokenizer(config: ModelConfig) -> PreTrainedTokenizerBase:
    name, revision = config.tokenizer, config.tokenizer_revision
    if config.tokenizer_mode.startswith("deepseek_v"):
        return _load_deepseek(config)
    tokenizer = _load(name, revision, config.trust_remote_code)
    if tokenizer.chat_template:
        return tokenizer
    if tekken := cached_file(
        name, "tekken.json", revision=revision, _raise_exceptions_for_missing_entries=False
    ):
        from mistral_common.integrations.chat_templates import chat_templates

        tokenizer.chat_template = chat_templates.convert_tokenizer_to_chat_template(
            tekken, use_special_token_variables=False
        )
    else:
        logger.warning("%s has no chat template, so it is prompted as a base model.", name)
    return tokenizer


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
