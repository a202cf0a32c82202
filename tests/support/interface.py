"""The product's public interface as it is now, in the form in which releases record it."""

import importlib
import inspect
from typing import get_args
from unittest.mock import Mock, patch

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from deployments import metrics
from deployments.config import AppConfig
from deployments.http.routes import build_api
from deployments.router.router import Router
from treeserve.commands.cli import app


def find(dotted_name):
    module, _, name = dotted_name.rpartition(".")
    return getattr(importlib.import_module(module), name)


def list_parameters(function):
    """In order, with `*` before those that are keywords only, and `=` after optional ones."""
    parameters = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def list_keys(model, prefix=""):
    """A pydantic model's keys with their defaults, nested ones included."""
    keys = {}
    for name, field in model.model_fields.items():
        key, kinds = prefix + (field.alias or name), [field.annotation, *get_args(field.annotation)]
        nested = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]
        for kind in nested:
            keys |= list_keys(kind, f"{key}.")
        if not nested:
            keys[key] = "required" if field.is_required() else to_jsonable_python(field.default)
    return keys


def list_config_keys():
    return list_keys(AppConfig)


def list_flags():
    """For each command, its flags and arguments with their defaults."""
    commands = typer.main.get_command(app).commands
    return {
        name: {flag: p.default for p in command.params for flag in p.opts}
        for name, command in commands.items()
    }


def list_routes():
    routes = build_api(Mock(), Mock()).routes
    return sorted(f"{method} {r.path}" for r in routes for method in r.methods - {"HEAD"})


def list_handle_methods():
    return [name for name in dir(Router) if not name.startswith("_")]


def list_metrics():
    record = Mock()
    with patch.multiple(metrics, Counter=record, Gauge=record, Histogram=record):
        for name, group in vars(metrics).items():
            if name.endswith("Metrics"):
                group()
    return sorted(call.args[0] for call in record.call_args_list)
