"""Where a command's decisions come from: a server, or models in this process."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from decision.embedding import Embeddings
from treeserve_client.wire.response import DecisionResponse, Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Backend(Protocol):
    async def decide(self, request: Mapping[str, Any]) -> DecisionResponse: ...

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        """Raises `NoEmbedderError` if there is none."""

    async def find_name(self) -> str:
        """What the target is called. Only a response's `weights` say which model it is."""

    async def find_fingerprint(self, request: Mapping[str, Any], role: Role) -> str:
        """A key for cached scores. It changes with the weights, and with the engine's settings."""

    async def start(self) -> None:
        """Raises now what the first request for the target would."""

    async def close(self) -> None: ...
