import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.config import ProxyLocation
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.config import AppConfig, ConfigError, TargetConfig
from deployments.http.guards import API_KEY_VARIABLE, check_access
from tokentree.log import warn
from treepass.config.cards import has_only_small_cards
from treeserve.environment import Device
from treeserve.local.default_model import DEFAULT_MODEL, choose_model
from treeserve_client.wire.errors import explain

_BUILDERS = ("deployments.app:build_app", "deployments.app.build_app")
_DEFAULT = Path(__file__).with_name("local.yaml")
# It would otherwise think aloud before each reply. No small model has its tokenizer, to draft with.
_DEFAULT_MODELS_KEYS = {"tool_parser": "hermes", "chat_template_kwargs": {"enable_thinking": False}}
_NO_ROOM = "serving without the drafter, as a card of 8 GB or less has no room for two engines"


def load_config(
    path: Path | None = None,
    *,
    model: str | None = None,
    host: str | None = None,
    port: int | None = None,
    device: Device | None = None,
    engine_args: Mapping[str, Any] | None = None,
    allow_anonymous: bool = False,
) -> ServeDeploySchema:
    """Read a Serve config or the default one, and change it as the command's flags say."""
    config = _read(path or _DEFAULT)
    http = config.http_options
    # Serve's default is every interface.
    own_host = http.host if "host" in http.model_fields_set else "127.0.0.1"
    http.host, http.port = host or own_host, port or http.port
    for application in list_own_applications(config):
        args = application.args
        if model:
            _replace_model(args, model)
        elif not path and choose_model(device) == DEFAULT_MODEL:
            _replace_model(args, DEFAULT_MODEL)
            args["target"] |= _DEFAULT_MODELS_KEYS
        if device:
            _choose_device(args, device)
        if engine_args:
            _add_engine_args(args["target"], engine_args)
        if allow_anonymous:
            args["allow_anonymous"] = True
        variables = os.environ | application.runtime_env.get("env_vars", {})
        check_access(http.host, variables.get(API_KEY_VARIABLE), AppConfig.from_args(args))
        if not path and "draft" in args and device != "cpu" and has_only_small_cards():
            warn(_NO_ROOM)
            del args["draft"]
    _do_without_proxy(config)
    return config


def list_own_applications(config: ServeDeploySchema) -> list[ServeApplicationSchema]:
    return [app for app in config.applications if app.import_path in _BUILDERS]


def _do_without_proxy(config: ServeDeploySchema) -> None:
    """Where it would have only one replica to choose from, unless the config says otherwise."""
    application, *others = config.applications
    has_chosen = "proxy_location" in config.model_fields_set or application.deployments
    if has_chosen or others or not (application.route_prefix and list_own_applications(config)):
        return
    args = application.args
    router = AppConfig.from_args(args).router
    is_set = "direct_ingress" in router.model_fields_set
    if router.direct_ingress if is_set else router.max_replicas == 1:
        args["router"] = (args.get("router") or {}) | {"direct_ingress": True}
        config.proxy_location = ProxyLocation.Disabled


def _read(path: Path) -> ServeDeploySchema:
    """Finds its mistakes before anything slow has started."""
    try:
        document = yaml.safe_load(path.read_bytes())
        config = ServeDeploySchema.model_validate(document)
        _refuse_unknown_keys(document, ServeDeploySchema, "")
        _refuse_unknown_keys(document.get("http_options", {}), HTTPOptionsSchema, "http_options.")
        for application in document["applications"]:
            _refuse_unknown_keys(application, ServeApplicationSchema, "applications[].")
        if not config.applications:
            raise ConfigError("applications: there are none")
        for application in list_own_applications(config):
            AppConfig.from_args(application.args)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error)}") from None
    except (yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from None
    return config


def _replace_model(args: dict[str, Any], model: str) -> None:
    """The config's drafter, adapters and parsers were chosen for another model."""
    args.pop("draft", None)
    target = args["target"]
    target["model"] = model
    for key in ("adapters", "tool_parser", "chat_template_kwargs"):
        target.pop(key, None)
    engine_args = target.get("engine_args") or {}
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
