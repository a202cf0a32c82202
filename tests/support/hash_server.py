"""The real routes over the hash scorer, in this process and without Ray."""

import threading
from contextlib import contextmanager
from functools import partial

import uvicorn

from decision.pipeline import decide
from decision.scoring.executor import LocalExecutor
from deployments.http.routes import ModelCard, build_api
from tests.support.hashes import HashScorer
from tests.support.scorer import make_model
from tests.support.servers import free_port, wait_for


class HashService:
    def __init__(self):
        self.decide = partial(decide, target=LocalExecutor(make_model(), HashScorer()))

    def list_models(self):
        return [ModelCard(id="hash", created=0)]


@contextmanager
def serving_hashes():
    """Gives the URL."""
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(build_api(HashService()), port=port, log_level="error"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started, seconds=30)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()
