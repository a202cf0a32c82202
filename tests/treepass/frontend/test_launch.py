import asyncio
import subprocess
import sys
import time
from multiprocessing import connection, spawn
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from vllm.v1.engine import utils as vllm_launcher

from tests.support.engines import eventually
from tests.support.servers import is_alive, wait_for
from treepass.frontend.launch import launch_engine

WITH_HEAD_START = """
from treepass.frontend.head_start import start_importing

start_importing()

import asyncio, os, time
from treepass.frontend.launch import launch_engine, vllm_launcher

def make():
    os.environ["LATE"] = "seen"
    code = "import os; print(os.getpid(), os.environ['LATE'], flush=True); os.read(os.pipe()[0], 1)"
    vllm_launcher.get_mp_context().Process(target=exec, args=(code,)).start()

asyncio.run(launch_engine(make))
time.sleep(600)
"""


async def test_cancelling_a_start_kills_its_core_and_shuts_down_what_it_made():
    cores, llm = [], Mock()

    def make():
        core = vllm_launcher.get_mp_context().Process(target=time.sleep, args=(600,))
        core.start()
        cores.append(core)
        connection.wait([core.sentinel])
        return llm

    start = asyncio.create_task(launch_engine(make))
    await eventually(lambda: cores)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    await eventually(lambda: llm.shutdown.called and not cores[0].is_alive())


async def test_only_our_cores_leave_out_the_main_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=None, __file__="a.py"))

    def runs_main():
        return any(key.startswith("init_main") for key in spawn.get_preparation_data("name"))

    assert not await launch_engine(runs_main)
    assert runs_main()
    assert vllm_launcher.get_mp_context().Process.__module__ == "multiprocessing.context"


def test_a_core_with_a_head_start_gets_later_variables_and_dies_with_its_replica():
    command = [sys.executable, "-c", WITH_HEAD_START]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as replica:
        try:
            pid, _ = next(line for line in replica.stdout if line.endswith(" seen\n")).split()
            core, children = psutil.Process(int(pid)), replica.children(recursive=True)
            assert "forkserver" in " ".join(core.parent().cmdline())
        finally:
            replica.kill()
    wait_for(lambda: not any(map(is_alive, children)), seconds=60)
