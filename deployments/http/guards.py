"""Who may call the HTTP routes."""

import os
import secrets
from dataclasses import dataclass
from ipaddress import ip_address

from fastapi import FastAPI
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.config import AppConfig, ConfigError
from deployments.http.bodies import send_error
from deployments.http.openapi import DOCS_PATHS
from deployments.page import PAGE_FILES
from treeserve_client.wire.errors import SHOULD_RETRY_HEADER, UnauthorizedError

API_KEY_VARIABLE = "TREESERVE_API_KEY"
_OPEN_PATHS = {"/health", *DOCS_PATHS, *PAGE_FILES}


def check_access(host: str | None, key: str | None, config: AppConfig) -> None:
    """Raises `ConfigError` if a server on `host` would be open to all, unasked."""
    if key is not None and not key.strip():
        raise ConfigError(f"{API_KEY_VARIABLE} is empty; give it a key, or unset it")
    if host and not (_is_loopback(host) or key or config.allow_anonymous):
        raise ConfigError(
            f"anyone who reaches {host} could use the server. Set {API_KEY_VARIABLE}, or choose"
            " to go without: --allow-anonymous, or allow_anonymous in the application's args"
        )


def add_guards(api: FastAPI, host: str | None, config: AppConfig) -> None:
    key = os.environ.get(API_KEY_VARIABLE)
    check_access(host, key, config)
    if key:
        api.add_middleware(_KeyGuard, key=key.strip().encode())
    if config.cors_origins:
        # Added last, so it runs first: a browser's preflight carries no key.
        api.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id", SHOULD_RETRY_HEADER],
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class _KeyGuard:
    """Closes every path that is not listed as open, so a new route is guarded by default."""

    app: ASGIApp
    key: bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or get_route_path(scope) in _OPEN_PATHS or self._fits(scope):
            await self.app(scope, receive, send)
        else:
            has_key = "authorization" in Headers(scope=scope)
            cause = "the API key is wrong" if has_key else "this server needs its API key"
            error = UnauthorizedError(f"{cause}; send it as `Authorization: Bearer KEY`")
            await send_error(error, scope)(scope, receive, send)

    def _fits(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        is_equal = secrets.compare_digest(key.strip().encode("latin-1"), self.key)
        return is_equal and scheme.lower() == "bearer"
