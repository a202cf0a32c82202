from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.config import AppConfig, ConfigError
from treepass.cards import has_only_small_cards
from treeserve.environment import Device
from treeserve.terminal import warn
from treewire.errors import explain

BUILDERS = ("deployments.app:build_app", "deployments.app.build_app")


def load_config(
    path: Path, *, model: str | None = None, port: int | None = None, device: Device | None = None
) -> ServeDeploySchema:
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
            if model:
                _replace_model(application.args, model)
            if device:
                _choose_device(application.args, device)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error)}") from None
    except (yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from None
    if "host" not in config.http_options.model_fields_set:
        config.http_options.host = "127.0.0.1"  # Serve's default is every interface
    if port:
        config.http_options.port = port
    return config


def load_default_config(
    *, model: str | None = None, port: int | None = None, device: Device | None = None
) -> ServeDeploySchema:
    path = Path(str(resources.files("treeserve") / "local.yaml"))
    config = load_config(path, model=model, port=port, device=device)
    [application] = config.applications
    if "draft" in application.args and device != "cpu" and has_only_small_cards():
        warn("serving without the drafter, as a card of 8 GB or less has no room for two engines")
        del application.args["draft"]
    return config


def _replace_model(args: dict[str, Any], model: str) -> None:
    """The config's drafter and parsers were chosen for another model."""
    args.pop("draft", None)
    target = args["target"]
    target["model"] = model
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


def _refuse_unknown_keys(section: dict[str, Any], model: type[BaseModel], prefix: str) -> None:
    """Serve itself ignores them."""
    for key in section:
        if key not in model.model_fields:
            raise ConfigError(f"{prefix}{key}: unknown key")
