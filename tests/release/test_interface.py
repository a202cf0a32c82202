"""A program that follows a release's user docs keeps working."""

import json
from pathlib import Path
from typing import get_type_hints

import pytest

from tests.support import interface
from treeserve import AsyncClient, Client
from treeserve_client.wire.errors import ErrorResponse
from treeserve_client.wire.response import Result

RELEASED = json.loads((Path(__file__).parent / "79aa80d/interface.json").read_text())


def assert_takes(function, released):
    """Every call that the released parameters allowed."""
    current = interface.list_parameters(function)
    positional = [name.rstrip("=") for name in released if not name.startswith("*")]
    assert [name.rstrip("=") for name in current[: len(positional)]] == positional
    assert {name.strip("*=") for name in released} <= {name.strip("*=") for name in current}
    required = {name.lstrip("*") for name in current if not name.endswith("=")}
    assert required <= {name.lstrip("*") for name in released}


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_arguments_and_members(name):
    found, released = interface.find(name), RELEASED["names"][name]
    if "parameters" in released:
        assert_takes(found, released["parameters"])
    if "keys" in released:
        assert released["keys"].items() <= interface.list_keys(found).items()
    for member, parameters in released.get("members", {}).items():
        assert hasattr(found, member)
        if parameters is not None:
            assert_takes(getattr(found, member), parameters)
    for base in released.get("bases", []):
        assert issubclass(found, interface.find(base))
    if "code" in released:
        assert found.code == released["code"]


@pytest.mark.parametrize("model", [Result, ErrorResponse])
def test_a_response_keeps_its_keys(model):
    assert RELEASED["bodies"][model.__name__].items() <= interface.list_keys(model).items()


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_the_clients_keep_their_options(client):
    [options] = get_type_hints(client.decide)["options"].__args__
    assert set(RELEASED["client options"]) <= get_type_hints(options).keys()


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_their_defaults(command):
    assert RELEASED["flags"][command].items() <= interface.list_flags()[command].items()


def test_the_config_keeps_its_keys_and_their_defaults():
    assert RELEASED["config keys"].items() <= interface.list_config_keys().items()


def test_the_server_keeps_its_routes_handle_methods_and_metrics():
    assert set(RELEASED["routes"]) <= set(interface.list_routes())
    assert set(RELEASED["handle methods"]) <= set(interface.list_handle_methods())
    assert set(RELEASED["metrics"]) <= set(interface.list_metrics())
