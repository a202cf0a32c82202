from types import SimpleNamespace

import pytest

from deployments.config import AppConfig, ConfigError
from deployments.http import ingress


def build_routes(monkeypatch, host, **args):
    """As a router does under `serve run` or `serve deploy`, where no command of ours checks."""
    client = SimpleNamespace(http_config=SimpleNamespace(host=host))
    monkeypatch.setattr(ingress, "_get_global_client", lambda: client)
    router = object.__new__(ingress.Ingress)
    router._config = AppConfig.from_args({"target": {"model": "m"}} | args)
    return router.__serve_build_asgi_app__()


def test_a_router_that_other_hosts_reach_needs_a_key_or_the_choice_to_go_without(monkeypatch):
    monkeypatch.delenv("TREESERVE_API_KEY", raising=False)
    with pytest.raises(ConfigError, match=r"anyone who reaches 0\.0\.0\.0"):
        build_routes(monkeypatch, "0.0.0.0")
    assert not build_routes(monkeypatch, "127.0.0.1").user_middleware
    assert not build_routes(monkeypatch, "0.0.0.0", allow_anonymous=True).user_middleware
    monkeypatch.setenv("TREESERVE_API_KEY", "k")
    assert build_routes(monkeypatch, "0.0.0.0", allow_anonymous=True).user_middleware
    monkeypatch.setenv("TREESERVE_API_KEY", " ")
    with pytest.raises(ConfigError, match="is empty"):
        build_routes(monkeypatch, "127.0.0.1")
