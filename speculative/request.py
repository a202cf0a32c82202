"""The request and response of `/v1/verify`."""

from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from treeserve_client.wire.input_model import ClosedModel

MAX_DRAFT_TOKENS = 1024
MAX_BATCH = 256


class VerifyRequest(ClosedModel):
    prompt_token_ids: list[int] = Field(min_length=1)
    """The text so far."""
    paths: list[list[int]] = Field(min_length=1, max_length=MAX_DRAFT_TOKENS)
    """Candidate continuations, of any lengths."""
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_k: int = Field(0, ge=-1)
    """0 and -1 keep every token."""
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    draft_logits: Any = Field(None, repr=False)
    """A row for each token of the one path: dense, or `{"token_ids", "logits"}`. Selects rejection
    sampling. Through a handle, it may hold arrays or be a Ray object reference."""

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if (num_tokens := sum(map(len, self.paths))) > MAX_DRAFT_TOKENS:
            raise ValueError(f"paths hold {num_tokens:,} tokens; the limit is {MAX_DRAFT_TOKENS:,}")
        if self.draft_logits is not None and len(self.paths) > 1:
            raise ValueError("draft_logits go with one path only")
        return self


class VerifyUsage(BaseModel):
    prompt_tokens: int
    cached_tokens: int
    draft_tokens: int
    """With shared prefixes counted once."""


class VerifyResponse(BaseModel):
    token_ids: list[int]
    """The accepted tokens, and then one of the target's."""
    accepted: int
    best_path: int
    usage: VerifyUsage
