"""The embedder: a small model that turns each text into a vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from decision.calibration.compatibility import MismatchError, check_weights
from decision.calibration.correction import unpack
from treeserve_client.wire.contexts import ContextError
from treeserve_client.wire.errors import DecisionError, InvalidRequestError
from treeserve_client.wire.limits import MAX_EMBEDDED_CHARACTERS
from treeserve_client.wire.profile import EmbeddingSpace, Profile, Weights
from treeserve_client.wire.request import Truncation


class NoEmbedderError(InvalidRequestError):
    def __init__(self, message: str = "this server's config has no embedder") -> None:
        super().__init__(message)


def explain_need(profile: Profile, fault: DecisionError) -> DecisionError:
    assert profile.embedder
    name = profile.embedder.weights.model
    message = f"calibration: the profile needs the embedder {name}: {fault.message}"
    return DecisionError.of(fault.code, message)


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

    def check_space(self, space: EmbeddingSpace) -> None:
        check_weights(space.weights, self.weights, "embedder")
        if len(unpack(space.mean)) != self.vectors.shape[1]:
            raise MismatchError("calibration: the profile was made with vectors of another length")


class Embedder(Protocol):
    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        """Takes at least one text, and puts `prompt` before each. May raise `DecisionError`."""
