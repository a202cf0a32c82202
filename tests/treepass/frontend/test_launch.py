import asyncio
import sys
import time
from multiprocessing import connection, spawn
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from vllm.v1.engine import utils as vllm_launcher

from tests.support.engines import eventually
from treepass.frontend.launch import launch_engine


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
