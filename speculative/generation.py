"""An OpenAI request, as far as treeserve reads it. The rest is vLLM's to check."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

MAX_SEQUENCES = 1024
"""Of one request: its prompts, times `n`."""
_ENGINE_KEYS = (
    "vllm_xargs",
    "kv_transfer_params",
    "ec_transfer_params",
    "prompt_embeds",
    "mm_payload",
)


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)


class _TextPart(_Open):
    type: Literal["text"]
    text: str


class _Prediction(_Open):
    type: Literal["content"]
    content: str | list[_TextPart]


def _check_text_only(message: dict[str, Any]) -> dict[str, Any]:
    # Any other part could make a replica fetch a URL.
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        if not (isinstance(part, dict) and part.get("type") in ("text", "refusal")):
            raise ValueError("only text content is served")
    return message


class _Envelope(_Open):
    model: str | None = None
    stream: bool | None = None
    n: int | None = Field(None, ge=1, le=128)
    use_beam_search: bool | None = None
    speculation: bool | None = None
    prediction: _Prediction | None = None
    messages: list[Annotated[dict[str, Any], AfterValidator(_check_text_only)]] = []
    prompt: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        extra = self.model_extra or {}
        if keys := [key for key in _ENGINE_KEYS if extra.get(key) is not None]:
            raise ValueError(f"{', '.join(keys)}: the engine's own arguments are not served")
        is_batch = isinstance(self.prompt, list) and not all(
            type(p) is int for p in self.prompt[:1]
        )
        if (count := (len(self.prompt) if is_batch else 1) * (self.n or 1)) > MAX_SEQUENCES:
            raise ValueError(f"{count:,} sequences are asked for; the limit is {MAX_SEQUENCES:,}")
        return self


@dataclass(frozen=True)
class Generation:
    is_chat: bool
    body: dict[str, Any]
    """Without the keys that are treeserve's own."""
    speculation: bool | None = None
    prediction: str | None = None

    @classmethod
    def from_data(cls, data: object, is_chat: bool) -> Self:
        """Raises pydantic's `ValidationError`."""
        envelope = _Envelope.model_validate(data)
        assert isinstance(data, dict)
        body = {key: data[key] for key in data.keys() - {"speculation", "prediction"}}
        content = envelope.prediction.content if envelope.prediction else None
        if isinstance(content, list):
            content = "".join(part.text for part in content)
        return cls(is_chat, body, envelope.speculation, content)

    @property
    def undraftable_options(self) -> list[str]:
        """Beam search makes a new request for each token. All else is exact under drafting."""
        return ["use_beam_search"] if self.body.get("use_beam_search") else []
