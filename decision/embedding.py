"""The embedder: a small model that turns each text into a vector."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.embeddings import Embedding, EmbeddingResponse, EmbeddingUsage
from treeserve_client.wire.limits import MAX_EMBEDDED_CHARACTERS
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.request import Truncation


def cut_for_embedder(text: str, keep: Truncation | None) -> str:
    """Raises `ContextError` if it is too long, and no part is chosen."""
    limit = MAX_EMBEDDED_CHARACTERS
    if len(text) <= limit:
        return text
    if keep is None:
        raise ContextError(
            f"has {len(text):,} characters, but the embedder reads {limit:,}; shorten it or set"
            " truncate"
        )
    if keep == "ends":
        half = (limit - 1) // 2
        return f"{text[:half]}\n{text[-half:]}"
    return text[:limit] if keep == "head" else text[-limit:]


@dataclass(frozen=True)
class Embeddings:
    weights: Weights
    vectors: np.ndarray
    """Of unit length."""
    num_tokens: list[int]
    """That were read of each text."""
    are_truncated: list[bool]
    """Whether each had more than `MAX_EMBEDDED_CHARACTERS`."""
    classification_prompt: str | None = None
    """What the model's makers put before a text that is to be classified, if not its default."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            parts[0].weights,
            np.concatenate([part.vectors for part in parts]),
            [count for part in parts for count in part.num_tokens],
            [flag for part in parts for flag in part.are_truncated],
            parts[0].classification_prompt,
        )

    @classmethod
    def from_response(cls, response: EmbeddingResponse) -> Self:
        """In base64."""
        vectors = [np.frombuffer(b64decode(str(row.embedding)), "<f4") for row in response.data]
        return cls(
            response.weights,
            np.array(vectors, np.float32),
            [row.tokens for row in response.data],
            [row.truncated for row in response.data],
            response.classification_prompt,
        )

    def to_response(self, encoding_format: str) -> EmbeddingResponse:
        def write(vector: np.ndarray) -> list[float] | str:
            if encoding_format == "base64":
                return b64encode(vector.astype("<f4").tobytes()).decode()
            return list(vector.tolist())

        rows = zip(self.vectors, self.num_tokens, self.are_truncated, strict=True)
        total = sum(self.num_tokens)
        return EmbeddingResponse(
            model=self.weights.model,
            data=[
                Embedding(index=n, embedding=write(vector), tokens=tokens, truncated=truncated)
                for n, (vector, tokens, truncated) in enumerate(rows)
            ],
            usage=EmbeddingUsage(prompt_tokens=total, total_tokens=total),
            weights=self.weights,
            classification_prompt=self.classification_prompt,
        )


class Embedder(Protocol):
    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        """Takes at least one text, and puts `prompt` before each. May raise `DecisionError`."""
