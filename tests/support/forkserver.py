"""Run once by the process that the tests' engines are forked from, to save each of them seconds."""

import gc
import multiprocessing
from functools import partialmethod

import vllm.v1.engine.core  # noqa: F401
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.platforms import current_platform
from vllm.v1.executor import multiproc_executor

if current_platform.is_cpu():
    import treepass.cpu.worker  # noqa: F401
    from treepass.cpu import linear

    # Each of these takes over a second, and has the same outcome in every engine.
    current_platform.register_triton_kernel_overrides()
    current_platform.register_triton_kernel_overrides = lambda: None
    times = linear._time_multiplication()
    linear._time_multiplication = lambda: times
    # Spawned ranks would each import vLLM again.
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    # They would also spin for a second after each message, on the other tests' cores.
    SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0)
    # An engine collects garbage as it starts and stops. This spares it the imported modules.
    gc.freeze()
    gc.unfreeze = lambda: None
