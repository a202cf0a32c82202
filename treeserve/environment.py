"""The environment variables that keep Ray and vLLM on this host."""

import gc
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Literal

from treepass.config.environment import CPU_CORE_ENVIRONMENT, choose_device, restoring_variables

Device = Literal["cpu", "gpu"]
NO_GPU = "the device is gpu, but no GPU was found; check the driver with nvidia-smi"

_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LOCAL_ENGINE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_LOCAL_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this gives Ray the node address 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would otherwise build the environment again for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # On a busy machine, Ray's lowered priority and 5 s limit would stop Serve from starting.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    # A frozen replica cannot drain, and its calls move only once it is dead.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}


def keep_local() -> None:
    """For a process that starts Ray. Call it before importing Ray or vLLM."""
    _set_defaults(_NO_TELEMETRY | _LOCAL_ENGINE | _LOCAL_RAY)
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # Ray would otherwise write one into the user's home.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def turn_off_telemetry() -> None:
    """Call it before importing vLLM or Hugging Face's libraries."""
    _set_defaults(_NO_TELEMETRY)


@contextmanager
def starting_engine(device: Device | None) -> Iterator[None]:
    """Import and start an engine without Ray inside this.

    Afterwards, the process's own work finds its GPUs and its network as they were.
    """
    with _BORROWED.share():
        _set_defaults(_NO_TELEMETRY | _LOCAL_ENGINE)
        choose_device(device)
        yield


def _set_defaults(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


class _BorrowedSettings:
    """Starts may overlap, so the first notes the settings and the last puts them back."""

    def __init__(self) -> None:
        self._lock, self._restoring = Lock(), ExitStack()
        self._num_starts = 0

    @contextmanager
    def share(self) -> Iterator[None]:
        with self._lock:
            if not self._num_starts:
                variables = restoring_variables(*CPU_CORE_ENVIRONMENT, *_LOCAL_ENGINE)
                self._restoring.enter_context(variables)
                self._restoring.callback(gc.set_threshold, *gc.get_threshold())
            self._num_starts += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_starts -= 1
                if not self._num_starts:
                    self._restoring.close()


_BORROWED = _BorrowedSettings()
