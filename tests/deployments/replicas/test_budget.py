import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.replicas.budget import Budget


class Engine:
    """Finishes the oldest admitted context at each step."""

    def __init__(self, max_tokens, **options):
        self.budget, self.admitted, self.running = Budget(max_tokens, **options), [], []

    async def submit(self, job, costs):
        async def run(cost):
            async with self.budget.hold(cost, sum(costs)):
                self.admitted.append(job)
                self.running.append(done := asyncio.Event())
                try:
                    await done.wait()
                finally:
                    self.running.remove(done)

        tasks = [asyncio.create_task(run(cost)) for cost in costs]
        await settle()
        return tasks

    async def step(self):
        self.running[0].set()
        await settle()


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize(("seconds", "num_running"), [(5, 1), (0.5, 4), (0.01, 8)])
async def test_a_slow_engine_holds_two_steps_of_bulk_work(monkeypatch, seconds, num_running):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("deployments.replicas.budget.time", clock)
    engine = Engine(100, step_s=1)
    await engine.submit("bulk", [10] * 50)
    assert len(engine.running) == 1
    clock.monotonic = lambda: seconds
    await engine.step()
    assert len(engine.running) == num_running
    await engine.submit("small", [10])
    assert engine.admitted[-1] == "small"


@pytest.mark.parametrize("costs", [[60], [60] * 9], ids=["small", "bulk"])
@pytest.mark.parametrize(("is_strict", "num_running"), [(True, 1), (False, 3)])
async def test_three_long_contexts_fit_unless_it_is_strict_and_leave_room_for_a_short_one(
    costs, is_strict, num_running
):
    engine = Engine(100, is_strict=is_strict)
    for _ in range(9):
        await engine.submit("long", costs)
    assert len(engine.running) == num_running
    await engine.submit("short", [10])
    assert engine.admitted[-1] == "short"


async def test_a_small_job_goes_before_bulk_jobs_that_came_first():
    engine = Engine(40)
    for job in ("bulk", "other bulk"):
        await engine.submit(job, [10] * 50)
    for job in ("small", "next"):
        await engine.submit(job, [10])
    assert engine.admitted == ["bulk"] * 3 + ["small"]
    await engine.step()
    assert engine.admitted[4:] == ["next"]


async def test_small_jobs_finish_one_by_one_and_the_smallest_first():
    engine = Engine(30)
    for job, costs in {"full": [30], "a": [10] * 3, "b": [10] * 3, "c": [10]}.items():
        await engine.submit(job, costs)
    for _ in range(6):
        await engine.step()
    assert "".join(engine.admitted[1:]) == "caaabbb"


@pytest.mark.parametrize(("costs", "share"), [([10] * 100, 25), ([40], 1)], ids=["bulk", "larger"])
async def test_endless_small_jobs_starve_no_other(costs, share):
    engine = Engine(40)
    await engine.submit("first", [40])
    await engine.submit("other", costs)
    while len(engine.admitted) <= 100:
        for _ in range(2):
            await engine.submit("small", [10])
        await engine.step()
    assert engine.admitted[1:101].count("other") == pytest.approx(share, rel=0.1)


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), max_size=6), st.randoms())
def test_the_bound_holds_and_cancelling_leaks_nothing(jobs, random):
    async def run():
        engine = Engine(20)
        tasks = [
            task for n, costs in enumerate(jobs) for task in await engine.submit(str(n), costs)
        ]
        while engine.running:
            assert engine.budget.num_held <= 20
            engine.running[0].set()
            if random.random() < 0.5:
                await asyncio.sleep(0)  # so that a task can be cancelled just as it is admitted
            random.choice(tasks).cancel()
            await settle()
        assert all(task.done() for task in tasks)
        assert engine.budget.num_held == 0

    asyncio.run(run())


async def test_small_jobs_pass_a_context_that_is_larger_than_the_budget_and_bulk_jobs_wait():
    engine = Engine(40)
    await engine.submit("large", [500, 500])
    for _ in range(200):
        await engine.submit("small", [40])
        engine.running[1].set()
        await settle()
    assert engine.admitted == ["large"] + ["small"] * 200
    await engine.step()
    assert engine.admitted[-1] == "large"
