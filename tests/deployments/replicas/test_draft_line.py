import asyncio
from dataclasses import replace

import pytest

from deployments.replicas.draft_line import DraftLine, listen
from speculative import Draft


@pytest.fixture
async def drafter():
    """Its address, and the calls that reached it."""
    calls = []

    async def draft_all(requests):
        calls.append(requests)
        if "fail" in requests:
            raise RuntimeError
        return {request: Draft.of([(len(request),)]) for request in requests}

    server, address = await listen("127.0.0.1", draft_all)
    yield address, calls
    server.close()


async def test_calls_at_once_each_get_their_own_drafts(drafter):
    line = DraftLine(drafter[0])
    replies = await asyncio.gather(*(line.draft_all(["x" * n]) for n in (1, 1_000_000, 3)))
    assert [d.tree.tokens[0] for r in replies for d in r.values()] == [1, 1_000_000, 3]
    line.close()


async def test_a_caller_without_the_key_is_not_heard(drafter):
    address, calls = drafter
    line = DraftLine(replace(address, key=bytes(32)))
    assert await line.draft_all(["a"]) == {}
    assert line.is_broken
    assert not calls


async def test_a_failure_breaks_the_line(drafter):
    line = DraftLine(drafter[0])
    assert await line.draft_all(["fail"]) == {}
    assert line.is_broken
