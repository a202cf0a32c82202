"""Lets a router take connections itself. Serve's proxy takes longer than a GPU's forward pass.

Serve's own direct ingress gives each replica some port of a range, for a load balancer to find.
Here it has the configured one, which the routers of a node share.
"""

import asyncio
from functools import partialmethod
from typing import Any

from ray.serve._private import http_util
from ray.serve._private.replica import Replica
from ray.serve.config import HTTPOptions
from starlette.types import ASGIApp, Receive, Scope, Send

from treepass.patches import patch

DIRECT_ENVIRONMENT = {
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",  # for Serve's HTTP metrics
    # It would wait for that load balancer.
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
}


class Turnstile:
    """Lets one new request in for each turn of the event loop.

    A burst's requests would otherwise take each stage together, and the model would get none until
    all had been parsed and tokenised.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._turn:
            await asyncio.sleep(0)
        await self._app(scope, receive, send)


def listen_once_started(options: HTTPOptions) -> None:
    """Call it before the deployment's constructor has ended."""
    patch(Replica, "_maybe_start_direct_ingress_servers", partialmethod(_listen, options))


async def _listen(replica: Any, options: HTTPOptions) -> None:
    if replica._direct_ingress_http_server:  # a new controller initialises its replicas again
        return
    options = http_util.configure_http_options_with_defaults(options)
    replica._http_options = options = http_util.configure_http_middlewares(options)
    started = await http_util.start_asgi_http_server(
        Turnstile(replica._direct_ingress_asgi),
        options,
        event_loop=asyncio.get_running_loop(),
        enable_so_reuseport=True,
    )
    replica._direct_ingress_http_server_task, replica._direct_ingress_http_server = started
