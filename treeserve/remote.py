"""A server, as the commands use it."""

from collections.abc import Mapping, Sequence
from typing import Any

from decision.embedding import Embeddings, NoEmbedderError
from decision.embedding_api import EmbeddingResponse
from treeserve_client.connection import Connection
from treeserve_client.wire.errors import DecisionError, NotFoundError, quote, quote_first
from treeserve_client.wire.response import Role


class RemoteModels(Connection):
    """A `Backend`."""

    def __init__(self, url: str, api_key: str | None = None, adapter: str | None = None) -> None:
        super().__init__(url, api_key)
        self._adapter = adapter

    async def embed(self, texts: Sequence[str], prompt: str | None = None) -> Embeddings:
        request = {"input": texts, "encoding_format": "base64"}
        if prompt is not None:
            request["prompt"] = prompt
        try:
            return (await self._post("/v1/embeddings", request, EmbeddingResponse)).to_embeddings()
        except DecisionError as error:
            # A server of the first release has no such route.
            if error.code == 404 or error.message == NoEmbedderError().message:
                raise NoEmbedderError from None
            raise

    async def find_fingerprint(self, request: Mapping[str, Any], role: Role) -> str:
        await self.find_name()
        response = await self.decide({**request, "contexts": ["-"]})
        return repr([response.weights.get(role), response.fingerprints.get(role)])

    async def find_name(self) -> str:
        """Also checks the adapter's name, as a server that has none would ignore it."""
        response = await self._call("GET", "/v1/models")
        try:
            model, *adapters = (str(card["id"]) for card in response.json()["data"])
        except (ValueError, LookupError, TypeError):
            raise DecisionError(f"{response.url} does not answer as treeserve does") from None
        if self._adapter and self._adapter not in adapters:
            known = quote_first(adapters) or "none"
            raise NotFoundError(
                f"no adapter is named {quote(self._adapter)}; the server has {known}"
            )
        return model

    async def start(self) -> None:
        """Raises `DecisionError` unless the server is there and takes the key."""
        await self.find_name()
