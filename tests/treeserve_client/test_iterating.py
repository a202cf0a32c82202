"""Answers one at a time, and progress."""

import asyncio
import gc
import sqlite3
from contextlib import aclosing, closing
from itertools import count, islice

import pandas as pd
import pytest

from tests.support.servers import wait_for
from treeserve_client import AsyncClient, Client
from treeserve_client.connection import Connection

SCHEMA = {"kind": {"choices": ["a", "b", "c"]}}
TEXTS = [f"text {n}" for n in range(100)]


@pytest.fixture(scope="module")
def expected(url):
    """Each from a request of its own."""
    with Client(url) as client:
        return [client.decide(SCHEMA, [text])[0] for text in TEXTS]


@pytest.fixture
def stuck(monkeypatch):
    """The requests in flight. Only the first text's is ever answered."""
    decide, requests = Connection.decide, []

    async def hang(self, request):
        if TEXTS[0] in request["contexts"]:
            return await decide(self, request)
        requests.append(request)
        try:
            await asyncio.Event().wait()
        finally:
            requests.remove(request)

    monkeypatch.setattr(Connection, "decide", hang)
    return requests


async def stream(texts):
    for text in texts:
        yield text


def test_a_cursor_is_read_in_its_own_thread(url, expected):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table mail (body)")
        database.executemany("insert into mail values (?)", zip(TEXTS))
        answers = Client(url).iter_answers(SCHEMA, database.execute("select body from mail"))
        gc.collect()  # the iterator alone keeps its client open
        assert list(answers) == expected


@pytest.mark.parametrize("kind", [iter, stream])
async def test_the_async_client_reads_either_kind_of_iterable(url, expected, kind):
    async with AsyncClient(url) as client:
        assert [answer async for answer in client.iter_answers(SCHEMA, kind(TEXTS))] == expected
        assert await client.decide(SCHEMA, kind(TEXTS)) == expected


@pytest.mark.parametrize("closed", ["iterator", "client"])
def test_it_reads_a_few_batches_ahead_and_stops_when_closed(url, expected, stuck, closed):
    numbers = count()
    with Client(url) as client:
        answers = client.iter_answers(SCHEMA, (f"text {n}" for n in numbers))
        assert list(islice(answers, 3)) == expected[:3]
        wait_for(lambda: len(stuck) == 3, seconds=30)
        (answers if closed == "iterator" else client).close()
        wait_for(lambda: not stuck, seconds=30)
    answers.close()
    assert next(numbers) <= 4 * 32


async def test_so_does_the_async_one(url, expected, stuck):
    numbers = count()
    texts = stream(f"text {n}" for n in numbers)
    async with AsyncClient(url) as client:
        async with aclosing(client.iter_answers(SCHEMA, texts)) as answers:
            assert (await anext(answers), len(stuck)) == (expected[0], 3)
        assert (stuck, next(numbers)) == ([], 4 * 8)


def test_an_error_of_the_source_reaches_the_caller(url):
    with pytest.raises(ZeroDivisionError):
        Client(url).decide(SCHEMA, (str(1 / n) for n in range(50, -1, -1)))


@pytest.mark.parametrize(("kind", "total"), [(list, 100), (pd.DataFrame, 100), (iter, None)])
async def test_a_function_hears_the_progress(url, kind, total):
    heard, heard_async = [], []
    Client(url).decide(SCHEMA, kind(TEXTS), progress=lambda *pair: heard.append(pair))
    async with AsyncClient(url) as client:
        await client.decide(SCHEMA, kind(TEXTS), progress=lambda *pair: heard_async.append(pair))
    for pairs in (heard, heard_async):
        assert (pairs[0], pairs[-1]) == ((8, total), (100, total))


def test_a_bar_is_shown_only_if_asked_for(url, capsys):
    Client(url).decide(SCHEMA, TEXTS)
    assert capsys.readouterr() == ("", "")
    list(Client(url).iter_answers(SCHEMA, TEXTS, progress=True))
    output, errors = capsys.readouterr()
    assert (output, "100/100" in errors) == ("", True)


def test_an_answer_shows_that_its_text_was_cut(url):
    with Client(url) as client:
        answers = client.decide(SCHEMA, ["short", "long " * 1000], truncate="head")
    assert [answer.truncated for answer in answers] == [False, True]
    assert ["truncated" in repr(answer) for answer in answers] == [False, True]
