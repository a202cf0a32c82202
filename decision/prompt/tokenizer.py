from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from decision.images import ImageSpec
from decision.prompt.chat_template import ChatFrame, find_frame, find_thinking_frame

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class TokenizerSpec:
    """All that it takes to write one model's prompts, as plain data that any process can load."""

    tokenizer_json: str
    chat_template: str
    unknown_token_id: int | None
    frame: ChatFrame
    thinking_frame: ChatFrame | None
    max_tokens: int
    """The most that a prompt and one answer may hold together."""
    images: ImageSpec | None = None

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", max_tokens: int) -> Self:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not a `tokenizers` tokenizer")
        return cls(
            tokenizer.backend_tokenizer.to_str(),
            str(tokenizer.chat_template or ""),
            tokenizer.unk_token_id,
            find_frame(tokenizer),
            find_thinking_frame(tokenizer),
            max_tokens,
        )
