"""Where a client's answers come from: a server, a Serve handle, or models in this process."""

from collections.abc import Mapping
from typing import Any, Protocol

from treeserve_client.wire.embeddings import EmbeddingResponse
from treeserve_client.wire.profile import Weights
from treeserve_client.wire.response import DecisionResponse, TaskDescription


class Backend(Protocol):
    """Its methods raise `DecisionError`. Tasks and requests are JSON, which it validates."""

    async def describe(self, task: Mapping[str, Any]) -> TaskDescription:
        """Starts the models that every request with this task would need."""

    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse: ...

    async def embed(
        self, request: Mapping[str, Any], wanted: Weights | None = None
    ) -> EmbeddingResponse:
        """With the `wanted` embedder, if it can choose. Raises `NoEmbedderError` if it has none."""

    async def list_models(self) -> list[str]:
        """The target's name, and then its adapters'. This starts no model."""

    def can_choose(self, model: str) -> bool:
        """Whether it runs this model in its target's place, for a request that names it."""
        return False

    async def find_fingerprint(self, model: str | None = None) -> str | None:
        """The target's, if it is known without `describe`, so that a full cache starts no model."""
        return None

    async def close(self) -> None:
        return None
