"""The client against a scripted server."""

import gc
import json
import multiprocessing
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import httpx
import pytest

from tests.support.servers import free_port
from treeserve import Client, DecisionError, NotFoundError, OverloadedError, UnavailableError
from treeserve_client.connection import Connection

SCHEMA = {"echo": {"type": "boolean"}}
pytestmark = pytest.mark.usefixtures("no_waits")


def echo(contexts):
    usage = {"context_tokens": 0, "scored_rows": 0}
    timings = ("prefill_ms", "scoring_ms", "total_ms", "rounds", "per_decision_ms")
    return {
        "model": "echo",
        "created": 0,
        "prompt_version": 1,
        "results": [{"decision": {"echo": c}, "fields": {}, "usage": usage} for c in contexts],
        "usage": usage | {"prompt_tokens": 0, "cached_tokens": 0},
        "timings": dict.fromkeys(timings, 0),
    }


@pytest.fixture
def serve():
    """Takes a function from a request's contexts to its status, or to None to hang up.

    A proxy's 500 and a fatal input's 503 have names in place of their numbers.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            contexts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["contexts"]
            if status := server.choose_status(contexts):
                code = {"proxy": 500, "fatal": 503}.get(status, status)
                error = {"error": {"code": code, "type": "scripted", "message": "no"}}
                body = json.dumps(echo(contexts) if code == 200 else error).encode()
                self.send_response(code)
                self.send_header("Retry-After", "0")
                if status == "fatal":
                    self.send_header("X-Should-Retry", "false")
                self.end_headers()
                self.wfile.write(b"Internal Server Error" if status == "proxy" else body)

    def serve(choose_status):
        server.choose_status = choose_status
        return f"http://127.0.0.1:{server.server_port}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield serve
        server.shutdown()


def test_busy_answers_and_dropped_connections_are_retried(serve):
    statuses = [200, "proxy", 503, None, 429]
    [answer] = Client(serve(lambda _: statuses.pop())).decide(SCHEMA, ["a"])
    assert (answer.value, statuses) == ({"echo": "a"}, [])


@pytest.mark.parametrize(("status", "error"), [(500, DecisionError), ("fatal", UnavailableError)])
def test_what_would_only_fail_again_is_not_retried(serve, status, error):
    calls = []
    with pytest.raises(error, match="no"):
        Client(serve(lambda c: calls.append(c) or status)).decide(SCHEMA, ["a"])
    assert len(calls) == 1


async def test_a_server_that_was_there_is_waited_for():
    replies = [httpx.Response(200, json=echo(["a"])), httpx.ConnectError("refused")]
    line = Connection("http://127.0.0.1:1")
    line._http._transport = httpx.MockTransport(Mock(side_effect=[*replies, replies[0]]))
    assert [(await line.decide({})).model for _ in range(2)] == ["echo"] * 2


def test_retries_end(serve):
    calls = []
    with pytest.raises(OverloadedError):
        Client(serve(lambda c: calls.append(c) or 429), max_retries=2).decide(SCHEMA, ["a"])
    assert len(calls) == 3


@pytest.mark.parametrize("status", [400, 413, 504])
def test_batches_shrink_to_the_servers_limits(serve, status):
    texts = [str(n) for n in range(50)]
    answers = Client(serve(lambda c: 200 if len(c) <= 3 else status)).decide(SCHEMA, texts)
    assert [answer.value["echo"] for answer in answers] == texts


def test_a_model_that_is_not_found_is_raised_at_once(serve):
    calls = []
    with pytest.raises(NotFoundError):
        Client(serve(lambda c: calls.append(c) or 404)).decide(SCHEMA, list("abcd"), model="legl")
    assert calls == [list("abcd")]


def test_a_server_that_is_not_there_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match=f"cannot reach {url}"):
        Client(url).decide(SCHEMA, ["a"])


def test_a_closed_client_says_so(serve):
    with Client(serve(lambda _: 200)) as client:
        pass
    with pytest.raises(RuntimeError, match="the client is closed"):
        client.decide(SCHEMA, ["a"])


def test_a_forked_child_neither_uses_nor_waits_for_its_parents_client(serve):
    clients = [Client(serve(lambda _: 200))]

    def use_and_drop():
        with pytest.raises(RuntimeError, match="belongs to the parent"):
            clients[0].decide(SCHEMA, ["a"])
        clients.clear()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=use_and_drop, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    with clients[0] as client:
        assert client.decide(SCHEMA, ["a"])[0].value == {"echo": "a"}


def test_an_interrupt_ends_a_wait_even_with_polars_imported():
    code = """
import asyncio, os, signal, polars, treeserve_client
async def interrupt_and_wait():
    await asyncio.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)
    await asyncio.Event().wait()
treeserve_client.Client().call(interrupt_and_wait)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert b"KeyboardInterrupt" in process.stderr
