"""The real routes over the hash scorer, in this process and without Ray."""

import threading
from contextlib import contextmanager

import uvicorn

from decision.pipeline import decide, describe
from decision.scoring.executor import LocalExecutor
from deployments.http.routes import build_api
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.servers import free_port, wait_for
from treeserve_client.wire.embeddings import EmbeddingRequest
from treeserve_client.wire.errors import NoEmbedderError


class HashService:
    def __init__(self, embedder=None):
        self.model, self.scorer, self.embedder = make_model(), HashScorer(), embedder

    async def decide(self, request):
        return await decide(request, LocalExecutor(self.model, self.scorer), embedder=self.embedder)

    async def describe(self, task):
        return await describe(task, LocalExecutor(self.model, self.scorer), embedder=self.embedder)

    async def embed(self, data):
        if not self.embedder:
            raise NoEmbedderError
        request = EmbeddingRequest.from_data(data)
        embeddings = await self.embedder.embed(request.input, request.prompt)
        return embeddings.to_response(request.encoding_format).model_dump()

    def list_models(self):
        return ["hash", *self.model.adapters]


@contextmanager
def serving_hashes(service=None):
    """Gives the URL."""
    port, api = free_port(), build_api(service or HashService(), check_ready=None)
    server = uvicorn.Server(uvicorn.Config(api, port=port, log_level="error"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started, seconds=30)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
