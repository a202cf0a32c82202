"""Serve's faster ways to carry a call, which take half the time of its defaults."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

# Requests have limits of their own, which are above gRPC's 4 MB.
_UNBOUNDED = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1)}

PROXY_ENVIRONMENT = _UNBOUNDED | {"RAY_SERVE_PROXY_USE_GRPC": "1"}
"""Proxies belong to the cluster, so an application cannot set these."""

_PROBE_PERIOD_S = 1.0
_REPLICA_ENVIRONMENT = _UNBOUNDED | {
    # Replicas never block their event loops, so calls need not hop between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
}


def replica_runtime_env(**variables: str) -> dict[str, Any]:
    """Serve does not add the application's to a deployment's own, so this starts from it."""
    inherited = ray.get_runtime_context().runtime_env if ray.is_initialized() else {}
    own = _REPLICA_ENVIRONMENT | variables
    return {**inherited, "env_vars": own | inherited.get("env_vars", {})}


def over_grpc(handle: DeploymentHandle[Any]) -> DeploymentHandle[Any]:
    """Not for arguments that hold an object reference, which Ray would then never free."""
    return handle.options(_by_reference=False)


async def hang_up_once_dead(replica: RunningReplica) -> None:
    """Cancels the gRPC calls that still wait for a replica, which may first drain.

    A lost node closes no connection, and gRPC would take seven minutes to find that out.
    """
    if replica._channel is None:
        return
    with suppress(ActorDiedError):
        while True:
            with suppress(ActorUnavailableError):
                await replica.get_queue_len(deadline_s=_PROBE_PERIOD_S)
            await asyncio.sleep(_PROBE_PERIOD_S)
    # The last replies of a replica that drained may still be on their way.
    await replica._channel.close(grace=_PROBE_PERIOD_S)
