from dataclasses import dataclass, replace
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
    earlier: "TokenizerSpec | None" = None
    """What prompt versions 1 and 2 use, if they give this model other tokens than it learnt."""

    def for_version(self, prompt_version: int) -> "TokenizerSpec":
        if self.earlier is None or prompt_version > 2:
            return self
        return replace(self.earlier, max_tokens=self.max_tokens, images=self.images)

    @classmethod
    def of(
        cls, tokenizer: "PreTrainedTokenizerBase", max_tokens: int, takes_parts: bool = False
    ) -> Self:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not a `tokenizers` tokenizer")
        return cls(
            tokenizer.backend_tokenizer.to_str(),
            str(tokenizer.chat_template or ""),
            tokenizer.unk_token_id,
            find_frame(tokenizer, takes_parts),
            find_thinking_frame(tokenizer, takes_parts),
            max_tokens,
        )
