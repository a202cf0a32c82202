"""OpenAI's embeddings on the wire. Our own keys let a caller fit a profile to them."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from treeserve_client.wire.input_model import ClosedModel
from treeserve_client.wire.limits import MAX_CONTEXTS
from treeserve_client.wire.profile import EmbedderPrompt, Weights
from treeserve_client.wire.request import Text


def _list_texts(given: object) -> object:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "must be text, as token ids belong to another model's tokenizer."
            " In LangChain, set check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


class EmbeddingRequest(ClosedModel):
    input: Annotated[
        list[Text], Field(min_length=1, max_length=MAX_CONTEXTS), BeforeValidator(_list_texts)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    model: str | None = None
    user: str | None = None
    prompt: EmbedderPrompt | None = None


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    tokens: int
    truncated: bool


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage
    weights: Weights
    classification_prompt: str | None = None
