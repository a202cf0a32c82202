"""Retries, against a target that fails to a script."""

import asyncio
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError

from decision.scoring.executor import JobProgress
from deployments.messages import GenerationWork, Refusal
from deployments.router.pool import ModelChangedError, ModelPool
from speculative.generation import Generation
from tests.support.scorer import make_model
from tokentree.shard import Shard
from treeserve_client.wire.errors import DecisionError, FatalInputError, UnavailableError

CALL = Shard([], [], []), 0, JobProgress(make_model(), 1, 1)


def scripted(*replies):
    sent, script = [], iter(replies)

    async def remote(work):
        sent.append(work)
        if isinstance(reply := next(script), BaseException):
            raise reply
        return reply

    async def stream(work):
        for chunk in await remote(work):
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    score = Mock(remote=lambda work: asyncio.create_task(remote(work)))
    target = Mock(score=score, generate=Mock(remote=stream))
    target.options.return_value = target
    return ModelPool(target, 1, lambda: None), sent


async def test_a_shard_is_retried_elsewhere():
    pool, sent = scripted(Refusal("engine_died", "a"), ActorDiedError(), ["scores"])
    assert await pool.score(*CALL) == ["scores"]
    assert [work.failed_replicas for work in sent] == [set(), {"a"}, {"a"}]


async def test_so_is_one_that_was_hung_up_on():
    pool, sent = scripted(asyncio.CancelledError(), ["scores"])
    assert await pool.score(*CALL) == ["scores"]
    assert len(sent) == 2


async def test_but_not_one_that_serve_cancelled_just_before_its_caller():
    pool, sent = scripted(asyncio.CancelledError(), ["scores"])
    scoring = asyncio.create_task(pool.score(*CALL))
    for _ in range(20):
        await asyncio.sleep(0)
    scoring.cancel()
    with pytest.raises(asyncio.CancelledError):
        await scoring
    assert len(sent) == 1


async def test_a_shard_that_kills_every_replica_is_retried_twice_and_no_more():
    pool, sent = scripted(*(Refusal("engine_died", name) for name in "abcde"))
    for _ in ("first", "again"):
        with pytest.raises(FatalInputError, match="3 replicas died"):
            await pool.score(*CALL)
    assert len(sent) == 3


async def test_other_inputs_still_run_after_a_fatal_one():
    pool, _ = scripted(*(Refusal("engine_died", name) for name in "abc"), ["scores"])
    with pytest.raises(FatalInputError):
        await pool.score(*CALL)
    assert await pool.score(Shard([1], [], []), *CALL[1:]) == ["scores"]


async def test_meeting_an_engine_that_is_already_dead_costs_no_retry():
    pool, _ = scripted(*[Refusal("engine_was_dead", "a")] * 4, ["scores"])
    assert await pool.score(*CALL) == ["scores"]


@pytest.mark.parametrize(
    ("reason", "error"), [("failed", DecisionError), ("other_model", ModelChangedError)]
)
async def test_other_refusals_are_not_retried(reason, error):
    pool, sent = scripted(Refusal(reason, "a"), ["scores"])
    with pytest.raises(error):
        await pool.score(*CALL)
    assert len(sent) == 1


async def test_a_stream_is_retried_only_before_its_first_chunk():
    pool, sent = scripted(ActorDiedError(), ["first", ActorDiedError()], ["again"])
    chunks = pool.generate(GenerationWork(Generation(True, {})))
    assert await anext(chunks) == "first"
    with pytest.raises(UnavailableError, match="in the middle of the stream"):
        await anext(chunks)
    assert len(sent) == 2
