import asyncio
from unittest.mock import Mock

import pytest

from deployments.router import liveness
from deployments.router.liveness import OptionalPool
from treeserve_client.wire.errors import UnavailableError


@pytest.fixture
def is_up(monkeypatch):
    """Probes wait for this event, as calls do for a replica."""
    monkeypatch.setattr(liveness, "_PATIENCE_S", 0.05)
    monkeypatch.setattr(liveness, "_PERIOD_S", 0.01)
    event = asyncio.Event()
    event.set()
    return event


def watch(is_up, *calls):
    """A pool whose `get_model` gives each of `calls` in turn."""
    return OptionalPool(Mock(is_up=is_up.wait, get_model=Mock(side_effect=calls)))


async def test_a_slow_call_is_awaited_while_the_deployment_answers(is_up):
    assert await watch(is_up, asyncio.sleep(0.2, "model")).get_model() == "model"


async def test_a_call_is_cancelled_when_it_goes_down_and_answered_once_it_is_back(is_up):
    async def hang():
        is_up.clear()
        await asyncio.Event().wait()

    pool = watch(is_up, call := asyncio.create_task(hang()), asyncio.sleep(0.02, "model"))
    with pytest.raises(UnavailableError, match="none is up"):
        await pool.get_model()
    await asyncio.wait([call])
    assert call.cancelled()

    is_up.set()
    await asyncio.sleep(0)
    assert await pool.get_model() == "model"


async def test_the_calls_error_is_raised(is_up):
    with pytest.raises(ZeroDivisionError):
        await watch(is_up, asyncio.to_thread(divmod, 1, 0)).get_model()
