import asyncio

import pytest

from tokentree.tasks import map_concurrently


async def test_results_keep_their_order_within_the_limit():
    running, counts = set(), []

    async def double(number):
        running.add(number)
        counts.append(len(running))
        for _ in range(10 - number):
            await asyncio.sleep(0)
        running.remove(number)
        return 2 * number

    assert await map_concurrently(double, range(10), 3) == list(range(0, 20, 2))
    assert max(counts) == 3


async def test_a_failure_cancels_the_rest():
    cancelled = []

    async def work(number):
        if number == 2:
            raise KeyError(number)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(number)

    with pytest.raises(KeyError):
        await map_concurrently(work, range(10), 3)
    assert sorted(cancelled) == [0, 1]
