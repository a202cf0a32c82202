"""A server, as the commands use it."""

from collections.abc import Mapping, Sequence
from typing import Any

from decision.embedding import Embeddings, NoEmbedderError
from decision.embedding_api import EmbeddingResponse
from treeserve_client.connection import Connection
from treewire import DecisionError
from treewire.response import Role


class RemoteModels(Connection):
    """A `Backend`."""

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        request = {"input": texts, "encoding_format": "base64"}
        try:
            return (await self._post("/v1/embeddings", request, EmbeddingResponse)).to_embeddings()
        except DecisionError as error:
            # A server of the first release has no such route.
            if error.code == 404 or error.message == NoEmbedderError().message:
                raise NoEmbedderError from None
            raise

    async def find_fingerprint(self, request: Mapping[str, Any], role: Role) -> str:
        response = await self.decide({**request, "contexts": ["-"]})
        return repr([response.weights.get(role), response.fingerprints.get(role)])

    async def find_model(self) -> str:
        response = await self._call("GET", "/v1/models")
        try:
            return str(response.json()["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise DecisionError(f"{response.url} does not answer as treeserve does") from None

    async def start(self) -> None:
        """Raises `DecisionError` unless the server is there and takes the key."""
        await self.find_model()
