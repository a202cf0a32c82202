from typing import Literal, Self

from pydantic import Field, model_validator

from treeserve_client.wire.input_model import ClosedModel


class SpeculationOptions(ClosedModel):
    max_depth: int = Field(6, ge=0, le=16)
    """The longest draft. 0 turns speculation off."""
    adaptive: bool = True
    """Choose each step's depth by measured speed. Otherwise it is always the longest."""
    paths: int = Field(1, ge=1, le=16)
    """Above 1, the drafter proposes a tree."""
    verification: Literal["coupled", "rejection"] = "coupled"
    top_k: int = Field(32, ge=1, le=128)
    """With `rejection`, the drafter samples among this many tokens, and sends their logits."""
    lookup: bool = True
    """Draft text that repeats by looking it up in the prompt and the output so far."""
    max_wait_ms: int | None = Field(None, gt=0, le=600_000)
    """Wait this long for a drafter in any state, so that timing does not decide on drafts."""

    @model_validator(mode="after")
    def _check_verification(self) -> Self:
        if self.verification == "rejection" and self.paths > 1:
            raise ValueError("rejection sampling is biased on a tree; set paths to 1")
        return self

    @property
    def max_draft_tokens(self) -> int:
        """Each further path adds one token."""
        return self.max_depth + self.paths - 1
