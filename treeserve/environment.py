import os
import secrets
from typing import Literal

Device = Literal["cpu", "gpu"]
NO_GPU = "--device is gpu, but no GPU was found; check the driver with nvidia-smi"

_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Despite its name, this gives Ray the node address 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Under `uv run`, Ray would otherwise build the environment again for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # On a busy machine, Ray's lowered priority and 5 s limit would stop Serve from starting.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    # A frozen replica cannot drain, and its calls move only once it is dead.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}


def keep_local() -> None:
    """Keep Ray and vLLM on this host, without telemetry. Call it before importing either."""
    for name, value in _LOCAL.items():
        os.environ.setdefault(name, value)
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # Ray would otherwise write one into the user's home.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
