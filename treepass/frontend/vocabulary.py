from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase


def check_same_vocabulary(target: PreTrainedTokenizerBase, draft_args: Mapping[str, Any]) -> None:
    """`draft_args` are the drafter's engine arguments, with its `model`.

    Only tokenizers are compared, so the models' embeddings may be padded differently.
    """
    draft = AutoTokenizer.from_pretrained(
        draft_args.get("tokenizer") or draft_args["model"],
        revision=draft_args.get("tokenizer_revision") or draft_args.get("revision"),
        trust_remote_code=draft_args.get("trust_remote_code", False),
    )
    ours, theirs = target.get_vocab(), draft.get_vocab()
    if differences := ours.items() ^ theirs.items():
        token, _ = min(differences, key=lambda entry: entry[1])
        raise ValueError(
            f"draft: {draft_args['model']} has another tokenizer than the target. For one,"
            f" {token!r} is token {theirs.get(token)} there and {ours.get(token)} here"
        )
