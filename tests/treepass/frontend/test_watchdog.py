"""The watchdog over a process that never answers, and does one of several things instead."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from treepass.frontend.watchdog import StallLimits, Watchdog

LIMITS = StallLimits(stopped=3, idle=5, period_s=0.1)
SLEEP, SPIN = "import time; time.sleep(600)", "while True: pass"
SPIN_IN_A_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SPIN!r}])"


@pytest.fixture
def start():
    processes = []

    def start(code):
        processes.append(psutil.Popen([sys.executable, "-c", code], stdin=subprocess.DEVNULL))
        return processes[-1]

    yield start
    for process in processes:
        Watchdog(None, [process], LIMITS)._kill()
        process.wait()


@pytest.mark.parametrize(
    ("code", "limits", "cause"),
    [
        (SLEEP, LIMITS, "neither finishes a step nor computes"),
        (SPIN, replace(LIMITS, busy=8), "one step has taken 0.8 s"),
    ],
)
async def test_an_engine_without_progress_is_killed(start, caplog, code, limits, cause):
    process = start(code)
    await Watchdog(asyncio.Event().wait, [process], limits).run()
    assert process.wait() == -9
    assert cause in caplog.text


async def test_so_is_one_whose_other_rank_spins_while_it_is_suspended(start, caplog):
    ranks = [start(SPIN), start(SPIN)]
    ranks[0].suspend()
    await Watchdog(asyncio.Event().wait, ranks, LIMITS).run()
    assert [rank.wait() for rank in ranks] == [-9, -9]
    assert "suspended" in caplog.text


@pytest.mark.parametrize(("code", "step_s"), [(SPIN, 1.5), (SPIN_IN_A_CHILD, 1.5), (SLEEP, 0)])
async def test_a_long_step_that_computes_and_an_idle_engine_are_left_alone(start, code, step_s):
    process, answers = start(code), []

    async def ping():
        if len(answers) == (1 if step_s else 10):
            raise RuntimeError("the engine was shut down")
        answers.append(await asyncio.sleep(step_s))

    await Watchdog(ping, [process], LIMITS).run()
    assert answers
    assert process.status() != psutil.STATUS_ZOMBIE
