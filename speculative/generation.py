"""An OpenAI request, as far as treeserve reads it. The rest is vLLM's to check."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from treeserve_client.wire.input_model import ClosedModel, InputModel, RequestModel
from treeserve_client.wire.request import CacheKey

MAX_SEQUENCES = 1024
"""Of one request: its prompts, times `n`."""
_ENGINE_KEYS = (
    "vllm_xargs",
    "kv_transfer_params",
    "ec_transfer_params",
    "prompt_embeds",
    "mm_payload",
)
_OWN_KEYS = ("speculation", "prediction", "prompt_cache_key")
_TOOL_ROLES = ("tool", "function")


class _Open(InputModel):
    model_config = ConfigDict(extra="allow", strict=True)


class _Part(ClosedModel):
    """Another type or key could send it to vLLM's multimodal parser, which fetches URLs."""

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None
    # Hints for other vendors' caches, which SDKs add and vLLM does not read.
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, part: object) -> object:
        if not (isinstance(part, dict) and part.get("type") in ("text", "refusal")):
            raise ValueError("only text content is served")
        if part.get(part["type"]) is None:
            raise ValueError(f"a part of type {part['type']} needs the key {part['type']}")
        return part


def _list_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Content: TypeAlias = Annotated[list[_Part], BeforeValidator(_list_parts)]


class _Prediction(_Open):
    type: Literal["content"]
    content: _Content


class _Message(_Open):
    role: str
    content: _Content | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        # An assistant's message may hold only tool calls.
        if self.content == [] and self.role != "assistant":
            raise ValueError("content is an empty list; give it a part, or make it a string")
        is_null = self.content is None and "content" in self.model_fields_set
        if is_null and self.role not in ("assistant", *_TOOL_ROLES):
            raise ValueError("content is null, which only an assistant's or a tool's may be")
        return self


class _Envelope(_Open, RequestModel):
    model: str | None = None
    stream: bool | None = None
    n: int | None = Field(None, ge=1, le=128)
    use_beam_search: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    speculation: bool | None = None
    prediction: _Prediction | None = None
    messages: list[_Message] = Field([])
    prompt: Any = None
    prompt_cache_key: CacheKey | None = None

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


def _drop_nulls(data: dict[str, Any]) -> dict[str, Any]:
    """SDKs write null for every key that is unset, and vLLM refuses it for many."""
    return {key: value for key, value in data.items() if value is not None}


def _write_message(message: dict[str, Any]) -> dict[str, Any]:
    given = _drop_nulls(message)
    if isinstance(given.get("content"), list):
        given["content"] = list(map(_drop_nulls, given["content"]))
    return {"content": ""} | given if given["role"] in _TOOL_ROLES else given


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
        body = {key: value for key, value in _drop_nulls(data).items() if key not in _OWN_KEYS}
        if envelope.prompt_cache_key:
            # vLLM's salt takes only some characters, and the caller may have given one too.
            salts = ascii([envelope.prompt_cache_key, body.get("cache_salt")])
            body["cache_salt"] = hashlib.sha256(salts.encode()).hexdigest()
        if envelope.messages:
            body["messages"] = list(map(_write_message, data["messages"]))
        parts = envelope.prediction.content if envelope.prediction else []
        prediction = "".join(part.text or "" for part in parts)
        return cls(is_chat, body, envelope.speculation, prediction or None)
