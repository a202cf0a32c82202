import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokentree.threads import run_in_thread, with_checkpoints


@pytest.mark.anyio
async def test_cancelled_work_stops_at_its_next_checkpoint_and_other_work_goes_on():
    done, has_begun, may_go_on = [], threading.Event(), threading.Event()

    def work(items):
        for item in with_checkpoints(items):
            has_begun.set()
            may_go_on.wait()
            done.append(item)

    with ThreadPoolExecutor(1) as thread:
        task = asyncio.create_task(run_in_thread(work, "abc", threads=thread))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        await asyncio.wait([task])
        may_go_on.set()
        await run_in_thread(work, "xyz", threads=thread)
    assert done == [*"axyz"]
