"""Turns a command's `**keys: Unpack[...]` into a flag for each of those request options."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import typer

from decision import DecisionRequest

Command = TypeVar("Command", bound=Callable[..., None])

# Where a command line cannot spell all that the request takes.
_NARROWER = {
    "calibration": Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A profile from calibrate.")
    ],
    "examples": Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Labelled rows to show the model."),
    ],
    "cascade": Annotated[
        bool,
        typer.Option(
            "--cascade", help="Let the embedder or the drafter answer what it is sure of."
        ),
    ],
}


def with_request_flags(command: Command) -> Command:
    signature = inspect.signature(command)
    *own, keys = signature.parameters.values()
    [options] = get_args(keys.annotation)
    flags = [_make_flag(name, kind) for name, kind in get_type_hints(options).items()]
    command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
    return command


def _make_flag(name: str, kind: Any) -> inspect.Parameter:
    field = DecisionRequest.model_fields[name]
    annotation = _NARROWER.get(name, Annotated[kind, typer.Option(help=field.description)])
    default = None if name == "examples" else field.default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
