import asyncio

import pytest

from deployments.router import liveness
from deployments.router.liveness import LivenessProbe

pytestmark = pytest.mark.anyio


@pytest.fixture
def is_up(monkeypatch):
    """Probes wait for this event, as calls do for a replica."""
    monkeypatch.setattr(liveness, "_PATIENCE_S", 0.05)
    monkeypatch.setattr(liveness, "_PERIOD_S", 0.01)
    return asyncio.Event()


async def test_slow_work_is_awaited_while_the_deployment_answers(is_up):
    is_up.set()
    assert await LivenessProbe(is_up.wait).attempt(asyncio.sleep(0.2))


async def test_work_is_cancelled_when_it_goes_down_and_done_again_once_it_is_back(is_up):
    async def hang():
        is_up.clear()
        await asyncio.Event().wait()

    is_up.set()
    watcher, work = LivenessProbe(is_up.wait), asyncio.create_task(hang())
    assert not await watcher.attempt(work)
    await asyncio.wait([work])
    assert work.cancelled()

    is_up.set()
    await asyncio.sleep(0)
    assert await watcher.attempt(asyncio.sleep(0.02))


async def test_the_works_error_is_raised(is_up):
    is_up.set()
    with pytest.raises(ZeroDivisionError):
        await LivenessProbe(is_up.wait).attempt(asyncio.to_thread(divmod, 1, 0))
