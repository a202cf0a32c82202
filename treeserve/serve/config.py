import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypedDict, Unpack

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.config import AppConfig, ConfigError, TargetConfig
from deployments.http.guards import API_KEY_VARIABLE, check_access
from treepass.config.cards import has_only_small_cards
from treeserve.environment import Device
from treeserve.log import warn
from treeserve_client.wire.errors import explain

BUILDERS = ("deployments.app:build_app", "deployments.app.build_app")


class Overrides(TypedDict, total=False):
    """What the command's flags change in a config."""

    model: str | None
    host: str | None
    port: int | None
    device: Device | None
    engine_args: Mapping[str, Any]
    allow_anonymous: bool


def load_config(path: Path, **overrides: Unpack[Overrides]) -> ServeDeploySchema:
    """Read a Serve config, and find its mistakes before anything slow has started."""
    try:
        document = yaml.safe_load(path.read_bytes())
        config = ServeDeploySchema.model_validate(document)
        _refuse_unknown_keys(document, ServeDeploySchema, "")
        _refuse_unknown_keys(document.get("http_options", {}), HTTPOptionsSchema, "http_options.")
        for application in document["applications"]:
            _refuse_unknown_keys(application, ServeApplicationSchema, "applications[].")
        ours = [app for app in config.applications if app.import_path in BUILDERS]
        if not config.applications:
            raise ConfigError("applications: there are none")
        for application in ours:
            AppConfig.from_args(application.args)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error)}") from None
    except (yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from None
    for application in ours:
        if model := overrides.get("model"):
            _replace_model(application.args, model)
        if device := overrides.get("device"):
            _choose_device(application.args, device)
        if engine_args := overrides.get("engine_args"):
            _add_engine_args(application.args["target"], engine_args)
        if overrides.get("allow_anonymous"):
            application.args["allow_anonymous"] = True
    http = config.http_options
    # Serve's default is every interface.
    own_host = http.host if "host" in http.model_fields_set else "127.0.0.1"
    http.host, http.port = overrides.get("host") or own_host, overrides.get("port") or http.port
    for application in ours:
        variables = os.environ | application.runtime_env.get("env_vars", {})
        key = variables.get(API_KEY_VARIABLE)
        check_access(http.host, key, AppConfig.from_args(application.args))
    return config


def load_default_config(**overrides: Unpack[Overrides]) -> ServeDeploySchema:
    config = load_config(Path(str(resources.files(__package__) / "local.yaml")), **overrides)
    [application] = config.applications
    if "draft" in application.args and overrides.get("device") != "cpu" and has_only_small_cards():
        warn("serving without the drafter, as a card of 8 GB or less has no room for two engines")
        del application.args["draft"]
    return config


def _replace_model(args: dict[str, Any], model: str) -> None:
    """The config's drafter, adapters and parsers were chosen for another model."""
    args.pop("draft", None)
    target = args["target"]
    target["model"] = model
    target.pop("adapters", None)
    target.pop("tool_parser", None)
    engine_args = target.get("engine_args", {})
    for section in (engine_args, engine_args.get("structured_outputs_config", {})):
        section.pop("reasoning_parser", None)


def _choose_device(args: dict[str, Any], device: Device) -> None:
    for section in filter(None, (args["target"], args.get("draft"))):
        if device == "cpu":
            section["num_gpus"] = 0
        elif section.get("num_gpus") == 0:
            del section["num_gpus"]
    if device == "cpu" and args.get("embedder"):
        args["embedder"]["num_gpus"] = 0


def _add_engine_args(target: dict[str, Any], engine_args: Mapping[str, Any]) -> None:
    target["engine_args"] = _merge(target.get("engine_args", {}), engine_args)
    try:
        TargetConfig.model_validate(target)
    except ValidationError as error:
        raise ConfigError(
            f"--engine-args: {explain(error).removeprefix('engine_args: ')}"
        ) from None


def _merge(own: Any, given: Any) -> Any:
    """A new mapping, as YAML's anchors may share the old one with the drafter."""
    if not (isinstance(own, Mapping) and isinstance(given, Mapping)):
        return given
    return {**own, **{key: _merge(own.get(key), value) for key, value in given.items()}}


def _refuse_unknown_keys(section: dict[str, Any], model: type[BaseModel], prefix: str) -> None:
    """Serve itself ignores them."""
    for key in section:
        if key not in model.model_fields:
            raise ConfigError(f"{prefix}{key}: unknown key")
